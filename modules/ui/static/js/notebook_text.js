// The notebook's text as pieces that know who wrote them, so that Undo takes back the model's alone.

const MOST_STEPS = 50;

export class NotebookText {
    // `history` is what `history()` gave for this text.
    constructor(text = "", history = null) {
        // Each is { text, step }, where a step is a generation and 0 is the user. A whole token also has
        // `probability` and `alternatives`.
        this.pieces = text ? [{ text, step: 0 }] : [];
        this.steps = []; // each is { id, cut }: the pieces that it replaced
        if (history?.runs.reduce((sum, [length]) => sum + length, 0) === text.length) {
            let at = 0;
            this.pieces = history.runs.map(([length, step]) => ({ text: text.slice(at, at += length), step }));
            this.steps = history.steps;
        }
    }

    get text() {
        return this.pieces.map(piece => piece.text).join("");
    }

    get canUndo() {
        return this.steps.some(step => this.isLeft(step));
    }

    // What Undo needs after a reload, as JSON. The colours are left out.
    history() {
        const runs = joined(this.pieces).map(({ text, step }) => [text.length, step]);
        return this.canUndo ? { runs, steps: this.steps.map(({ id, cut }) => ({ id, cut: joined(cut) })) } : null;
    }

    // `caret` is where the change ended, which settles its place among repeated characters.
    edit(text, caret) {
        const old = this.text, shortest = Math.min(old.length, text.length);
        let head = 0, tail = 0;
        while (tail < Math.min(shortest, text.length - caret) && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
        while (head < shortest - tail && old[head] === text[head]) head++;
        const typed = { text: text.slice(head, text.length - tail), step: 0 };
        const [before] = split(this.pieces, head), [, after] = split(this.pieces, old.length - tail);
        if (before.at(-1)?.step === 0) typed.text = before.pop().text + typed.text;
        this.pieces = [...before, typed, ...after].filter(piece => piece.text);
    }

    // Starts a generation, in place of the text from `at` on.
    begin(at) {
        const [kept, cut] = split(this.pieces, at);
        this.pieces = kept;
        this.steps = [...this.steps.slice(1 - MOST_STEPS), { id: (this.steps.at(-1)?.id ?? Date.now()) + 1, cut }];
    }

    append(tokens) {
        const step = this.steps.at(-1).id;
        this.pieces = [...this.pieces, ...tokens.filter(token => token.text).map(token => ({ ...token, step }))];
    }

    undo() {
        this.steps = this.steps.filter(step => this.isLeft(step));
        const { id, cut } = this.steps.pop(), first = this.pieces.findIndex(piece => piece.step === id);
        const at = first < 0 ? this.pieces.length : first;
        this.pieces = [...this.pieces.slice(0, at), ...cut, ...this.pieces.slice(at).filter(piece => piece.step !== id)];
    }

    // The token that ends at or after this place, with its `start`.
    tokenAt(caret) {
        let start = 0;
        for (const piece of this.pieces) {
            if (start < caret && caret <= start + piece.text.length) return piece.alternatives ? { ...piece, start } : null;
            start += piece.text.length;
        }
        return null;
    }

    // Whether undoing it would change anything, now or after the later ones are undone.
    isLeft({ id, cut }) {
        const holds = pieces => pieces.some(piece => piece.step === id);
        return cut.length > 0 || holds(this.pieces) || this.steps.some(step => holds(step.cut));
    }
}

// The pieces before and after a place. One that is cut in two is no longer a token.
function split(pieces, at) {
    const before = [], after = [];
    for (const piece of pieces) {
        if (at >= piece.text.length) before.push(piece);
        else if (at <= 0) after.push(piece);
        else {
            before.push({ text: piece.text.slice(0, at), step: piece.step });
            after.push({ text: piece.text.slice(at), step: piece.step });
        }
        at -= piece.text.length;
    }
    return [before, after];
}

function joined(pieces) {
    const runs = [];
    for (const { text, step } of pieces) {
        if (runs.at(-1)?.step === step) runs.at(-1).text += text;
        else runs.push({ text, step });
    }
    return runs;
}
