// One message of a chat, with its tools.

import { copy, counted, growWithText, icon, iconButton, make, speedText } from "./dom.js";
import { reporting } from "./page.js";
import { address, get } from "./server.js";

const ENDINGS = { cancelled: "Stopped", length: "Reached the length limit", edited: "Edited" };

// `act(action, messageId, text)` asks the server for a change.
export function messageElement(message, chat, isLast, act) {
    const element = make(`article.turn.${message.role}${isLast ? ".last" : ""}`);
    if (message.role === "user") {
        const files = message.attachments.map(name => make("span.file", {}, icon("attach"), name));
        element.append(make("div.files", {}, files), message.text && make("div.said", {}, message.text));
    } else {
        element.append(...replyParts(message, chat));
    }
    if (!message.writing && chat.id) element.append(footer(message, isLast, act, element));
    return element;
}

function replyParts(message, chat) {
    const reply = make("div.reply", { innerHTML: message.html, onclick: copyCode, "aria-busy": message.writing });
    typeset(reply);
    const dropped = message.details.dropped_messages;
    return [
        chat.character && make("div.speaker", {}, face(chat), chat.character),
        make("details.reasoning", { hidden: !message.reasoning },
            make("summary", {}, "Reasoning"), make("p", {}, message.reasoning)),
        reply,
        message.details.error && make("p.failure", { role: "alert" }, message.details.error),
        dropped > 0 && make("p.dropped", {},
            `${counted(dropped, "old message")} left out to fit the context. The system prompt stays.`),
    ].filter(Boolean);
}

function face(chat) {
    const picture = chat.picture && make("img", { src: address("picture", { name: chat.character }), alt: "" });
    return make("span.face", { "aria-hidden": true }, picture || [...chat.character][0]);
}

// Applies a change to a reply that is being written. Blocks that stand are left alone, selection and all.
export function grow(element, change) {
    const reply = element.querySelector(".reply"), reasoning = element.querySelector(".reasoning");
    if (change.keep === 0) reply.replaceChildren();
    while (reply.children.length > change.keep) reply.lastElementChild.remove();
    reply.insertAdjacentHTML("beforeend", change.blocks.join(""));
    typeset(reply);
    if ("reasoning" in change) reasoning.lastChild.textContent = change.reasoning;
    reasoning.hidden = !reasoning.lastChild.textContent;
    reasoning.firstChild.textContent = change.thinking ? "Thinking…" : "Reasoning";
}

function footer(message, isLast, act, element) {
    const isReply = message.role === "assistant", answers = isReply && !message.greeting;
    const tool = (name, label, action = name) => iconButton(name, label, () => act(action, message.id));
    return make("footer", {},
        make("div.tools", {},
            stepper(message, act),
            message.text && iconButton("copy", "Copy", event => copyFrom(event.currentTarget, message.text)),
            iconButton("edit", "Edit", () => edit(message, element, act)),
            (answers || (isLast && !isReply)) && tool("regenerate", "Regenerate"),
            isReply && isLast && message.text && tool("continue", "Continue"),
            tool("branch", "Branch from here"),
            isLast && !message.greeting && tool("remove", "Remove the last turn")),
        isReply && make("p.note", { title: origin(message.details) }, note(message.details)));
}

function note(details) {
    const ending = "model" in details && !details.ending ? "Interrupted" : ENDINGS[details.ending];
    return [ending, speedText(details)].filter(Boolean).join(" · ");
}

function origin(details) {
    return details.model ? `${details.model}, seed ${details.seed}` : "";
}

function stepper({ id, versions }, act) {
    if (versions.length < 2) return null;
    const at = versions.indexOf(id);
    const step = (name, label, to) =>
        iconButton(name, label, () => act("choose", versions[to]), { disabled: !(to in versions) });
    return make("span.stepper", {},
        step("left", "Previous version", at - 1), `${at + 1} / ${versions.length}`, step("right", "Next version", at + 1));
}

function edit(message, element, act) {
    const input = make("textarea", { value: message.text, "aria-label": "Edited text", rows: 2 });
    const close = () => editor.remove();
    const finish = action => async () => (await act(action, message.id, input.value)) && close();
    const isOwn = message.role === "user";
    const editor = make("div.editor", {}, input, make("div", {},
        make("button.button", { onclick: close }, "Cancel"),
        make(`button.button${isOwn ? "" : ".primary"}`, { onclick: finish("save") }, "Save"),
        isOwn && make("button.button.primary", { onclick: finish("resend") }, "Save and resend")));
    input.oninput = () => growWithText(input);
    input.onkeydown = event => {
        if (event.key === "Escape") close();
        if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) editor.lastChild.lastChild.click();
    };
    element.append(editor);
    growWithText(input);
    input.focus();
}

function copyCode({ target }) {
    if (target.matches("[data-copy-code]")) copyFrom(target, target.closest(".code").querySelector("code").textContent);
}

const copyFrom = reporting(async (button, text) => {
    await copy(text);
    const before = button.restingLabel ??= button.firstChild;
    button.replaceChildren(button.matches(".tool") ? icon("check") : "Copied");
    setTimeout(() => button.replaceChildren(before), 1500);
});

let katex = null;

// KaTeX is fetched from this server when the first formula shows.
async function typeset(root) {
    const formulas = root.querySelectorAll(".math:not(.set)");
    if (!formulas.length) return;
    katex ??= get("katex").then(({ js, css }) => {
        document.head.append(make("link", { rel: "stylesheet", href: css }));
        return import(new URL(js, document.baseURI));
    });
    for (const formula of formulas) formula.classList.add("set");
    const { render } = (await katex).default;
    for (const formula of formulas) {
        const displayMode = formula.matches(".display");
        render(formula.textContent, formula, { displayMode, throwOnError: false, strict: false, maxSize: 20 });
    }
}
