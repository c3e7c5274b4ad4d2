// Keeps the Characters form as a draft of the character that it shows, until it is saved or discarded.

import { make } from "./dom.js";
import { draft, draftNames, draftsReady, setDraft } from "./drafts.js";
import { tell } from "./page.js";

const PREFIX = "character/"; // then its name, which is empty for a new one
const FIELDS = ["name", "context", "greeting", "user-name"]; // in the order of the server's
const note = make("p.edited", { role: "status" });
let refill;

const field = name => document.querySelector(`#character-${name} :is(input, textarea)`);
const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);

// A "select" event asks the server to fill the form again.
export async function mount(element, trigger) {
    refill = () => trigger("select", {});
    element.append(note);
    element.closest(".card").addEventListener("input", async () => {
        const name = field("chosen").value, typed = FIELDS.map(each => field(each).value);
        await draftsReady;
        setDraft(PREFIX + name, typed);
        showNote(name);
    });
}

// Gives the new values of `settled` and the fields.
export async function withDraft(settled, chosen, ...stored) {
    await draftsReady;
    chosen ??= "";
    if (settled) {
        const { name, fields } = JSON.parse(settled), typed = draft(PREFIX + name);
        setDraft(PREFIX + name, null);
        if (typed && fields && !same(typed, fields)) setDraft(PREFIX + chosen, typed); // typed after Save
    }
    showNote(chosen);
    return ["", ...(draft(PREFIX + chosen) ?? stored)];
}

function showNote(chosen) {
    const name = PREFIX + chosen, typed = draft(name);
    const others = draftNames().filter(each => each.startsWith(PREFIX) && each !== name)
        .map(each => each.slice(PREFIX.length) || "a new character");
    const put = value => (setDraft(name, value), refill());
    const discard = () => (put(null), tell("Discarded the changes", { undo: () => put(typed) }));
    note.replaceChildren(
        ...(typed ? ["These changes are not saved yet. ", make("button", { onclick: discard }, "Discard them"), " "] : []),
        ...(others.length ? [`Unsaved changes wait in: ${others.join(", ")}.`] : []));
}
