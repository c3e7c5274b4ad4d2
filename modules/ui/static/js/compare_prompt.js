// Keeps the prompt in Compare as a draft.

import { draft, draftsReady, setDraft } from "./drafts.js";

const NAME = "compare/prompt", BOX = "#compare-prompt textarea";

addEventListener("input", ({ target }) => target.matches(BOX) && draftsReady.then(() => setDraft(NAME, target.value)));

// What the box should show. Typing may have begun while this script was being fetched.
export async function withDraft(shown) {
    await draftsReady;
    if (document.activeElement.matches(BOX)) setDraft(NAME, document.activeElement.value);
    return draft(NAME) ?? shown;
}
