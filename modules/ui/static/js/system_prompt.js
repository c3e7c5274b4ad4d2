// Keeps the system prompt in Settings as a draft until the server says that it has saved it.

import { draft, draftsReady, setDraft } from "./drafts.js";

const NAME = "settings/system prompt";

export async function mount(element, trigger, props, watch) {
    watch("value", () => JSON.parse(props.value).text === draft(NAME) && setDraft(NAME, null));
    await draftsReady;
    element.closest(".card").addEventListener("input", ({ target }) => {
        if (target.closest("#system-prompt")) setDraft(NAME, target.value);
    });
}

// What the box should show. A change to it saves it.
export async function withDraft(stored) {
    await draftsReady;
    if (draft(NAME) === stored) setDraft(NAME, null);
    return draft(NAME) ?? stored;
}
