// One message of a chat, with its tools.

import { copy, counted, growWithText, icon, iconButton, make, progressLine, speedText } from "../dom.js";
import { chatDraft, draft, setDraft } from "../drafts.js";
import { reporting, tell } from "../page.js";
import { address, get } from "../server.js";
import { thumbnail } from "./thumbnail.js";

const ENDINGS = { cancelled: "Stopped", length: "Reached the length limit", edited: "Edited" };

// `act(action, messageId, text)` asks the server for a change.
export function messageElement(message, chat, isLast, act) {
    const element = make(`article.turn.${message.role}${isLast ? ".last" : ""}`);
    if (message.role === "user") {
        const files = message.attachments.map(name => make("span.file", {}, icon("attach"), name));
        element.append(make("div.files", {}, message.pictures.map(thumbnail), files), message.text && make("div.said", {}, message.text));
    } else {
        element.append(...replyParts(message, chat));
    }
    if (!chat.id) {
        element.append(make("footer", {}, stepper(message, act))); // between a character's greetings
    } else if (!message.writing) {
        const name = chatDraft(chat.id, `edit/${message.id}`);
        element.append(footer(message, isLast, act, () => focusEditor(element.appendChild(editor(message, name, act)))));
        if (draft(name) !== null) element.append(editor(message, name, act));
    }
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
        message.writing && progressLine(),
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

function footer(message, isLast, act, edit) {
    const isReply = message.role === "assistant", answers = isReply && !message.greeting;
    const tool = (name, label, action = name) => iconButton(name, label, () => act(action, message.id));
    return make("footer", {},
        make("div.tools", {},
            stepper(message, act),
            message.text && iconButton("copy", "Copy", event => copyFrom(event.currentTarget, message.text)),
            iconButton("edit", "Edit", edit),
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

// A changed text is kept as the draft `name`, so the editor is open again whenever its message is shown.
function editor(message, name, act) {
    const input = make("textarea", { value: draft(name) ?? message.text, "aria-label": "Edited text", rows: 2 });
    const isOwn = message.role === "user";

    function close() {
        if (draft(name) !== null) setDraft(name, null);
        for (const open of document.querySelectorAll(`.editor[data-draft="${name}"]`)) { // it may be a new one by now
            const turn = open.parentNode;
            open.remove();
            // After a slow save, the user may already be typing elsewhere.
            if (document.activeElement === document.body) turn.querySelector("[aria-label=Edit]").focus({ preventScroll: true });
        }
    }

    function cancel() {
        const turn = element.parentNode, typed = draft(name);
        close();
        const undo = () => {
            setDraft(name, typed);
            if (!turn.querySelector(".editor")) focusEditor(turn.appendChild(editor(message, name, act)));
        };
        if (typed !== null) tell("Discarded the edit", { undo });
    }

    const finish = action => async () => (await act(action, message.id, input.value)) && close();
    const element = make("div.editor", { "data-draft": name }, input, make("div", {},
        make("button.button.closes", { onclick: cancel }, "Cancel"),
        make(`button.button${isOwn ? "" : ".primary"}`, { onclick: finish("save") }, "Save"),
        isOwn && make("button.button.primary", { onclick: finish("resend") }, "Save and resend")));
    input.oninput = () => {
        setDraft(name, input.value === message.text ? null : input.value);
        growWithText(input);
    };
    element.onkeydown = event => {
        if (event.key === "Escape" && !event.isComposing) cancel();
        if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) element.lastChild.lastChild.click();
    };
    requestAnimationFrame(() => growWithText(input));
    return element;
}

// Calls `change`, which replaces messages in `log`. If the control with the focus goes, the one in its place gets it.
export function keepingFocus(log, otherwise, change) {
    const focused = document.activeElement, at = [...log.children].indexOf(focused.closest(".turn"));
    change();
    if (at < 0 || focused.isConnected) return;
    const turn = log.children[at], editor = turn?.querySelector(".editor");
    if (editor && focused.closest(".editor")) return focusEditor(editor);
    const arrows = [...(focused.closest(".stepper") && turn?.querySelectorAll(".stepper button:enabled") || [])];
    const arrow = arrows.find(each => each.title === focused.title) ?? arrows[0];
    if (arrow) arrow.focus({ preventScroll: true });
    else otherwise();
}

function focusEditor(element) {
    growWithText(element.firstChild);
    element.firstChild.focus();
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
        const text = formula.textContent;
        try {
            render(text, formula, { displayMode, throwOnError: false, strict: false, maxSize: 20 });
        } catch {
            formula.textContent = text; // it is nested too deeply
        }
    }
}
