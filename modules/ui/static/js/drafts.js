// What has been typed and not yet sent or saved, by name. The server keeps it for the account.
// Until the server has a change, the tab's sessionStorage does, so a reload in between loses nothing.

import { make } from "./dom.js";
import { watchStatus } from "./page.js";
import { get, post } from "./server.js";

export const NOTEBOOK = "notebook"; // saved like a draft, but to a route of its own
const STORAGE_VERSION = 2;
const SAVE_MS = 500, RETRY_MS = 2000;

const values = new Map();
const unsaved = new Set(); // names
const unstored = new Set(); // those of them that are past the browser's quota
const changes = new Map(); // how often each has been set
const listeners = [];
const warning = make("p.unsaved", { role: "status" });
let prefix, timer, saving = Promise.resolve();

// Use the rest only after this.
export const draftsReady = new Promise(resolve => watchStatus(status => "user" in status && resolve(status.user)))
    .then(async user => {
        prefix = `halfbyte/${STORAGE_VERSION}/${encodeURIComponent(user ?? "")}/`;
        for (const key of Object.keys(sessionStorage).filter(each => each.startsWith(prefix))) {
            setDraft(key.slice(prefix.length), JSON.parse(sessionStorage.getItem(key)));
        }
        while (!await load()) await new Promise(resolve => setTimeout(resolve, RETRY_MS));
        migrateFirstVersion();
        addEventListener("focus", load);
    });

export function draft(name) {
    return values.get(name) ?? null;
}

export function draftNames() {
    return [...values.keys()].filter(name => draft(name) !== null);
}

export function chatDraft(chat, part) {
    return `chat/${chat || "new"}/${part}`;
}

export function isUnsaved(name) {
    return unsaved.has(name);
}

// Calls `listener` when drafts from another tab may have come.
export function watchDrafts(listener) {
    listeners.push(listener);
}

// Null removes it.
export function setDraft(name, value) {
    values.set(name, value);
    changes.set(name, (changes.get(name) ?? 0) + 1);
    unsaved.add(name);
    try {
        sessionStorage.setItem(prefix + name, JSON.stringify(value));
        unstored.delete(name);
    } catch {
        sessionStorage.removeItem(prefix + name); // an older value would replace a newer one
        unstored.add(name);
    }
    timer ??= setTimeout(saveDrafts, SAVE_MS);
}

// Gives whether the server has them all. If not, the page says so, and tries again.
export function saveDrafts() {
    clearTimeout(timer);
    timer = null;
    return saving = saving.then(async () => {
        let failure = null;
        for (const name of [...unsaved]) await save(name).catch(error => (failure = error));
        if (!failure) {
            warning.remove();
        } else if (failure.status !== 401) { // that one is on its way to the login page
            const text = `What you typed is not saved yet. ${failure.message}. Trying again…`;
            if (warning.textContent !== text) warning.textContent = text;
            if (!warning.isConnected) document.getElementById("app").append(warning);
            timer ??= setTimeout(saveDrafts, RETRY_MS);
        }
        return !failure;
    });
}

async function save(name, options) {
    const value = draft(name), change = changes.get(name);
    await (name === NOTEBOOK ? post("notebook", { text: value }, {}, options) : post("drafts", { name, value }, {}, options));
    if (changes.get(name) !== change) return;
    unsaved.delete(name);
    unstored.delete(name);
    sessionStorage.removeItem(prefix + name);
}

// Takes the server's, but for those that this tab has changed since.
async function load() {
    const before = new Map(changes), pending = new Set([NOTEBOOK, ...unsaved]);
    const stored = await get("drafts").catch(() => null);
    if (!stored) return false;
    for (const name of new Set([...values.keys(), ...Object.keys(stored)])) {
        if (!pending.has(name) && changes.get(name) === before.get(name)) values.set(name, stored[name]);
    }
    for (const listener of listeners) listener();
    return true;
}

// It had one draft for all chats, under "typed".
function migrateFirstVersion() {
    const typed = sessionStorage.getItem("typed"), name = chatDraft(sessionStorage.getItem("chat"), "text");
    if (typed) setDraft(name, [draft(name), typed].filter(Boolean).join("\n"));
    sessionStorage.removeItem("typed");
}

addEventListener("blur", () => unsaved.size && saveDrafts());
addEventListener("pagehide", () => unsaved.forEach(name => save(name, { keepalive: true }).catch(() => {})));
addEventListener("beforeunload", event => (warning.isConnected || unstored.size) && event.preventDefault());
