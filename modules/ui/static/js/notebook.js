// The Notebook tab: one text, which the user and the model both write in.

import { counted, make, parts, speedText } from "./dom.js";
import { reporting, watchStatus, whenShown } from "./page.js";
import { get, lines, post } from "./server.js";

export function mount(element) {
    reporting(() => new Notebook(parts(element)).start())();
}

class Notebook {
    constructor(ui) {
        this.ui = ui;
        this.text = "";
        this.saved = "";
        this.tokens = []; // those that the model wrote: { start, text, probability, alternatives }
        this.earlier = []; // for Undo: the text and tokens before each generation
    }

    async start() {
        const { ui } = this;
        ui.text.oninput = () => this.edited(ui.text.value);
        ui.text.onscroll = () => (ui.tokens.scrollTop = ui.text.scrollTop);
        ui.text.onclick = ui.text.onkeyup = () => this.showAlternatives();
        ui.text.onkeydown = event => {
            if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) ui.generate.click();
            if (event.key === "Escape") ui.stop.click();
        };
        ui.generate.onclick = reporting(() => this.generate(this.text));
        ui.stop.onclick = reporting(() => post("notebook/stop"));
        ui.undo.onclick = () => this.undo();
        ui.colour.onchange = () => (this.paint(), this.showAlternatives());
        await this.load();
        ui.text.readOnly = false;
        whenShown(ui.paper, () => this.load().catch(() => {}));
        watchStatus(status => status.state === "ready" && this.saveSoon());
    }

    // Takes what another tab has written, unless this one has changes of its own.
    async load() {
        const saved = this.saved, text = await get("notebook");
        if (!this.writing && this.text === saved && this.saved === saved) this.edited((this.saved = text));
    }

    // Tokens keep their colours if the change lies wholly before or after them.
    edited(text) {
        const old = this.text, shortest = Math.min(old.length, text.length);
        let head = 0, tail = 0;
        while (head < shortest && old[head] === text[head]) head++;
        while (tail < shortest - head && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
        this.set(text, this.tokens.flatMap(token => {
            if (token.start + token.text.length <= head) return [token];
            return token.start >= old.length - tail ? [{ ...token, start: token.start + text.length - old.length }] : [];
        }));
    }

    set(text, tokens) {
        Object.assign(this, { text, tokens });
        if (this.ui.text.value !== text) this.ui.text.value = text;
        this.ui.undo.disabled = this.writing || !this.earlier.length;
        this.paint();
        this.saveSoon();
    }

    async generate(prompt) {
        const { ui } = this;
        // It is read-only while the model writes, and until the stored text has come.
        if (ui.text.readOnly || !ui.length.reportValidity()) return;
        this.earlier.push([this.text, this.tokens]);
        this.setWriting(true);
        this.edited(prompt);
        try {
            for await (const { tokens, details } of lines("notebook/complete", { text: prompt, tokens: +ui.length.value || 200 })) {
                this.append(tokens);
                ui.speed.textContent = speedText(details);
                if (details.error) throw new Error(details.error);
            }
        } finally {
            if (this.text === this.earlier.at(-1)[0]) this.earlier.pop();
            this.setWriting(false);
            this.set(this.text, this.tokens);
        }
    }

    append(tokens) {
        const area = this.ui.text, atEnd = area.scrollHeight - area.scrollTop - area.clientHeight < 60;
        let whole = this.text;
        const added = tokens.map(([written, probability, alternatives]) => {
            const text = written.replaceAll("\r", ""); // a textarea would change it, and shift the colours
            whole += text;
            return { start: whole.length - text.length, text, probability, alternatives };
        });
        this.set(whole, [...this.tokens, ...added.filter(token => token.text)]);
        if (atEnd) area.scrollTop = area.scrollHeight;
    }

    setWriting(writing) {
        const { ui } = this;
        this.writing = ui.text.readOnly = ui.generate.hidden = writing;
        ui.stop.hidden = !writing;
        this.showAlternatives();
    }

    undo() {
        this.ui.speed.textContent = "";
        this.set(...this.earlier.pop());
        this.showAlternatives();
    }

    saveSoon() {
        this.timer ??= setTimeout(reporting(async () => {
            this.timer = null;
            const { text } = this;
            if (text !== this.saved) await post("notebook", { text });
            this.saved = text;
            if (this.writing) return;
            const count = await post("notebook/count", { text });
            this.ui.count.textContent = count === null ? "" : `${counted(count, "token")} in all`;
        }), 500);
    }

    // The colours are on a copy of the text that lies behind the real one.
    paint() {
        const pieces = [];
        let at = 0;
        for (const token of this.ui.colour.checked ? this.tokens : []) {
            token.mark ??= make("mark", { style: `--hue: ${Math.round(130 * token.probability)}` }, token.text);
            pieces.push(this.text.slice(at, token.start), token.mark);
            at = token.start + token.text.length;
        }
        if (pieces.length) pieces.push(`${this.text.slice(at)}\n`);
        this.ui.tokens.replaceChildren(...pieces.filter(Boolean));
        this.ui.tokens.scrollTop = this.ui.text.scrollTop;
    }

    showAlternatives() {
        const { alternatives, colour, text } = this.ui, caret = text.selectionStart;
        const token = !this.writing && this.tokens.find(each => each.start < caret && caret <= each.start + each.text.length);
        alternatives.hidden = !colour.checked;
        if (!token) {
            const hint = "Green was likely and red was not. Click a coloured token to see its alternatives.";
            return alternatives.replaceChildren(make("p.quiet", {}, hint));
        }
        const odds = probability => `${(100 * probability).toFixed(1)}%`;
        const shown = piece => make("code", {}, piece.replaceAll("\n", "↵"));
        const take = piece => reporting(() => this.generate(this.text.slice(0, token.start) + piece));
        alternatives.replaceChildren(
            make("p", {}, shown(token.text), ` had ${odds(token.probability)}. Go on from here with:`),
            ...token.alternatives.map(([piece, probability]) =>
                make("button.button", { onclick: take(piece), disabled: piece.includes("\ufffd") },
                    shown(piece), make("span.quiet", {}, odds(probability)))));
    }
}
