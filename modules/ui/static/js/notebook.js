// The Notebook tab: one text, which the user and the model both write in.

import { counted, make, parts, progressLine, showProgress, speedText } from "./dom.js";
import { NOTEBOOK, draft, draftsReady, isUnsaved, setDraft, watchDrafts } from "./drafts.js";
import { NotebookText } from "./notebook_text.js";
import { reporting, tell, watchStatus, whenShown } from "./page.js";
import { get, lines, post } from "./server.js";

const HISTORY = "notebook/history";

export function mount(element) {
    reporting(() => new Notebook(parts(element)).start())();
}

class Notebook {
    constructor(ui) {
        this.ui = ui;
        this.content = null; // until the stored text has come
        this.changes = 0;
        this.reading = progressLine();
        ui.speed.parentNode.before(this.reading);
    }

    async start() {
        const { ui } = this, load = () => this.load().catch(() => {});
        ui.text.oninput = () => (this.content.edit(ui.text.value, ui.text.selectionEnd), this.changed());
        ui.text.onscroll = () => (ui.tokens.scrollTop = ui.text.scrollTop);
        ui.text.onclick = ui.text.onkeyup = () => this.showAlternatives();
        ui.text.onkeydown = event => {
            if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) ui.generate.click();
        };
        ui.generate.onclick = reporting(() => this.generate(ui.text.value.length));
        ui.stop.onclick = reporting(() => post("notebook/stop"));
        ui.undo.onclick = () => this.undo();
        ui.colour.onchange = () => (this.paint(), this.showAlternatives());
        await draftsReady;
        whenShown(ui.paper, load);
        watchDrafts(load);
        watchStatus((status, previous) => {
            if (previous?.state === "offline") load();
            if (status.state === "ready") this.countSoon();
        });
        await this.load();
    }

    // Takes what another tab has written, unless this one has changes of its own.
    async load() {
        const changes = this.changes, text = isUnsaved(NOTEBOOK) ? draft(NOTEBOOK) : await get("notebook");
        if (this.writing || changes !== this.changes || text === this.content?.text) return;
        this.content = new NotebookText(text, draft(HISTORY));
        this.setWriting(false);
        this.show();
    }

    changed() {
        this.changes++;
        setDraft(NOTEBOOK, this.content.text);
        const history = this.content.history();
        if (history || draft(HISTORY)) setDraft(HISTORY, history);
        this.show();
    }

    show() {
        const { ui, content: { text, canUndo } } = this;
        if (ui.text.value !== text) ui.text.value = text;
        ui.undo.disabled = this.writing || !canUndo;
        this.paint();
        this.countSoon();
    }

    // Goes on from `at`, beginning with `opening`.
    async generate(at, opening = "") {
        const { ui } = this;
        // It is read-only while the model writes, and until the stored text has come.
        if (ui.text.readOnly || !ui.length.reportValidity()) return;
        const wanted = ui.length.valueAsNumber;
        this.setWriting(true);
        this.content.begin(at);
        try {
            this.append([[opening]]);
            const batches = lines("notebook/complete", { text: this.content.text, tokens: wanted });
            for await (const { tokens, details, progress } of batches) {
                showProgress(this.reading, progress);
                if (!progress) this.append(tokens);
                ui.speed.textContent = speedText(details);
                if (details.error) throw new Error(details.error);
                if (details.ending === "length" && details.tokens < wanted) {
                    tell(`The context had room for ${details.tokens.toLocaleString("en")} of the ${counted(wanted, "token")}`);
                }
            }
        } finally {
            showProgress(this.reading, null);
            this.setWriting(false);
            this.show();
        }
    }

    append(tokens) {
        const area = this.ui.text, atEnd = area.scrollHeight - area.scrollTop - area.clientHeight < 60;
        // A textarea would change a carriage return, and shift the colours.
        this.content.append(tokens.map(([text, probability, alternatives]) =>
            ({ text: text.replaceAll("\r", ""), probability, alternatives })));
        this.changed();
        if (atEnd) area.scrollTop = area.scrollHeight;
    }

    setWriting(writing) {
        const { ui } = this, hadFocus = [ui.generate, ui.stop].includes(document.activeElement);
        this.writing = ui.text.readOnly = ui.generate.hidden = writing;
        ui.stop.hidden = !writing;
        if (hadFocus) (writing ? ui.stop : ui.generate).focus();
        this.showAlternatives();
    }

    undo() {
        this.ui.speed.textContent = "";
        this.content.undo();
        this.changed();
        if (!this.content.canUndo) this.ui.text.focus();
        this.showAlternatives();
    }

    countSoon() {
        this.timer ??= setTimeout(async () => {
            this.timer = null;
            if (this.writing || !this.content) return;
            const { text } = this.content, count = await post("notebook/count", { text }).catch(() => null);
            if (text === this.content.text) this.ui.count.textContent = count === null ? "" : `${counted(count, "token")} in all`;
        }, 500);
    }

    // The colours are on a copy of the text that lies behind the real one.
    paint() {
        const pieces = (this.ui.colour.checked && this.content?.pieces) || [];
        const painted = piece => piece.alternatives
            ? piece.mark ??= make("mark", { style: `--hue: ${Math.round(130 * piece.probability)}` }, piece.text)
            : piece.text;
        this.ui.tokens.replaceChildren(...pieces.map(painted), "\n");
        this.ui.tokens.scrollTop = this.ui.text.scrollTop;
    }

    showAlternatives() {
        const { alternatives, colour, text } = this.ui;
        const token = !this.writing && this.content?.tokenAt(text.selectionStart);
        alternatives.hidden = !colour.checked;
        if (!token) {
            const hint = "Green was likely and red was not. Click a coloured token to see its alternatives.";
            return alternatives.replaceChildren(make("p.quiet", {}, hint));
        }
        const odds = probability => `${(100 * probability).toFixed(1)}%`;
        const shown = piece => make("code", {}, piece.replaceAll("\n", "↵"));
        const take = piece => reporting(() => this.generate(token.start, piece));
        alternatives.replaceChildren(
            make("p", {}, shown(token.text), ` had ${odds(token.probability)}. Go on from here with:`),
            ...token.alternatives.map(([piece, probability]) =>
                make("button.button", { onclick: take(piece), disabled: piece.includes("\ufffd") },
                    shown(piece), make("span.quiet", {}, odds(probability)))));
    }
}
