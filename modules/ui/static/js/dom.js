// Builds elements. Strings always become text, so nothing that a user or a model wrote is ever markup.

export function make(description, properties = {}, ...children) {
    const [tag, ...classes] = description.split(".");
    const element = document.createElement(tag);
    if (classes.length) element.classList.add(...classes);
    for (const [name, value] of Object.entries(properties)) {
        if (name.includes("-") || name === "role") element.setAttribute(name, value);
        else element[name] = value;
    }
    element.append(...children.flat().filter(Boolean));
    return element;
}

// The elements under `root` that have a data-part, by its value.
export function parts(root) {
    for (const element of root.querySelectorAll("[data-icon]")) element.prepend(icon(element.dataset.icon));
    return Object.fromEntries([...root.querySelectorAll("[data-part]")].map(each => [each.dataset.part, each]));
}

const ICONS = {
    attach: "M18 9v7a6 6 0 0 1-12 0V7a4 4 0 0 1 8 0v9a2 2 0 0 1-4 0V9",
    branch: "M7 4v12a2.3 2.3 0 1 0 .01 0M17 9a2.3 2.3 0 1 0-.01 0c0 5-10 2-10 7",
    check: "M5 13l5 5 9-11",
    close: "M6 6l12 12M18 6L6 18",
    continue: "M5 6l6 6-6 6M13 6l6 6-6 6",
    copy: "M11 9h7a2 2 0 0 1 2 2v7a2 2 0 0 1-2 2h-7a2 2 0 0 1-2-2v-7a2 2 0 0 1 2-2zM5 15a1 1 0 0 1-1-1V6a2 2 0 0 1 2-2h8a1 1 0 0 1 1 1",
    edit: "M4 20l1-5L16 4l4 4L9 19zM14 6l4 4",
    import: "M12 4v11M8 11l4 4 4-4M5 20h14",
    left: "M14 6l-6 6 6 6",
    menu: "M4 7h16M4 12h16M4 17h10",
    more: "M5 12h1M11.5 12h1M18 12h1",
    plus: "M12 5v14M5 12h14",
    regenerate: "M19.5 14a7.7 7.7 0 1 1-1.5-7l2 2M20 4v5h-5",
    remove: "M4 7h16M10 4h4M6 7l1 13h10l1-13",
    restore: "M4.5 14a7.7 7.7 0 1 0 1.5-7l-2 2M4 4v5h5",
    right: "M10 6l6 6-6 6",
    send: "M12 19V5M6 11l6-6 6 6",
    stop: "M8 8h8v8H8z",
};

export function icon(name) {
    const holder = make("span.icon", { "aria-hidden": true });
    holder.innerHTML = `<svg viewBox="0 0 24 24"><path d="${ICONS[name]}"/></svg>`;
    return holder;
}

export function iconButton(name, label, onclick, properties = {}) {
    return make("button.tool", { type: "button", title: label, "aria-label": label, onclick, ...properties }, icon(name));
}

export function bar(fraction) {
    return make("span.bar", {}, make("i", { style: `width: ${100 * Math.min(1, fraction)}%` }));
}

export function counted(number, noun) {
    return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

// Shows in `element` how far the model has read a long prompt, or hides it if `progress` is null.
export function showProgress(element, progress) {
    element.hidden = !progress;
    if (!progress) return;
    const { done_tokens: done, prompt_tokens: total } = progress;
    const words = `${done.toLocaleString("en")} of ${counted(total, "token")}`;
    Object.assign(element, { ariaValueMax: total, ariaValueNow: done, ariaValueText: words });
    element.replaceChildren(bar(done / total), `Reading the prompt: ${words}`);
}

export function progressLine() {
    return make("p.reading", { role: "progressbar", "aria-label": "Reading the prompt", hidden: true });
}

// How a generation went, from the server's details.
export function speedText(details) {
    if (!("tokens" in details)) return "";
    const wait = details.first_token_ms < 1000
        ? `${Math.round(details.first_token_ms)} ms`
        : `${(details.first_token_ms / 1000).toFixed(1)} s`;
    const tokens = counted(details.tokens, "token") + (details.continued_from ? " added" : "");
    return `${details.tokens_per_second?.toFixed(1)} tokens/s · ${tokens} · first in ${wait}`;
}

export function growWithText(textarea) {
    textarea.style.height = "auto";
    textarea.style.height = `${textarea.scrollHeight}px`;
}

export async function copy(text) {
    if (navigator.clipboard) return navigator.clipboard.writeText(text);
    // Under --listen the page is plain HTTP, where browsers withhold the clipboard.
    const holder = make("textarea", { value: text, style: "position: fixed; opacity: 0" });
    (document.querySelector("dialog[open]") ?? document.body).append(holder);
    holder.select();
    document.execCommand("copy");
    holder.remove();
}
