// What the tabs share: the server's status, notices, and moving between tabs.

import { make } from "./dom.js";
import { get, keepToAccount, post } from "./server.js";

const listeners = [];
let status = null;
let timer = null;
let notice = null;

// Calls `listener(status, previous)` now if there is a status, and at each change.
export function watchStatus(listener) {
    listeners.push(listener);
    if (status) listener(status, null);
    else if (listeners.length === 1) refreshStatus();
}

// Polled, since a browser allows six connections to a host and an open one for each tab would use them up.
export async function refreshStatus() {
    const offline = { ...status, state: "offline", status: "The server cannot be reached", jobs: [] };
    const fresh = await get("status").catch(() => offline);
    if ("user" in fresh) keepToAccount(fresh.user);
    if (JSON.stringify(fresh) !== JSON.stringify(status)) {
        const previous = status;
        status = fresh;
        for (const listener of listeners) listener(fresh, previous);
    }
    const busy = ["loading", "offline"].includes(fresh.state) || fresh.jobs.some(job => job.state === "running");
    clearTimeout(timer);
    timer = setTimeout(() => document.hidden || refreshStatus(), busy ? 500 : 3000);
}

document.addEventListener("visibilitychange", () => document.hidden || refreshStatus());
addEventListener("focus", refreshStatus);

export function tell(text, { failed = false, undo = null } = {}) {
    notice?.remove();
    const shown = notice = make(`div.notice${failed ? ".failed" : ""}`, { role: failed ? "alert" : "status" },
        make("span", {}, text),
        undo && make("button", { onclick: reporting(() => (shown.remove(), undo())) }, "Undo"),
        failed && make("button", { onclick: () => shown.remove() }, "Dismiss"));
    document.getElementById("app").append(shown);
    setTimeout(() => shown.remove(), failed || undo ? 15000 : 1500 + 50 * text.length);
}

// The same function, telling the user of its error.
export function reporting(action) {
    return async (...values) => {
        try {
            return await action(...values);
        } catch (error) {
            tell(error.message, { failed: true });
        }
    };
}

export function openTab(name) {
    document.querySelector(`#tabs [role=tab][data-tab-id=${name}]`).click();
}

// Calls `listener` whenever `element` comes into view: its tab is chosen, or the window is returned to.
export function whenShown(element, listener) {
    let visible = true;
    new IntersectionObserver(entries => {
        const wasVisible = visible;
        visible = entries.at(-1).isIntersecting;
        if (visible && !wasVisible) listener();
    }).observe(element);
    addEventListener("focus", () => visible && listener());
}

export const startChat = reporting(async character => {
    await post("draft", { character });
    sessionStorage.setItem("chat", "");
    openTab("Chat");
    dispatchEvent(new Event("halfbyte-new-chat"));
});
