// The box where a message is typed, and its attachments. Each chat has its own, and null is the new chat.

import { growWithText, icon, iconButton, make } from "../dom.js";
import { chatDraft, draft, setDraft, watchDrafts } from "../drafts.js";
import { chooseFiles } from "../files.js";
import { reporting } from "../page.js";
import { post } from "../server.js";
import { thumbnail } from "./thumbnail.js";

export class Composer {
    // A message stays in the box until `send(chat, text, files)` has stored it, and calls `take`.
    constructor(ui, send) {
        Object.assign(this, { ui, send, chat: null, writing: false, queue: Promise.resolve() });
        this.reading = new Set(); // the files that the server is reading: { chat, name, done }
        this.waiting = new Map(); // by chat: the send that waits for those
        this.sending = new Set(); // chats
        watchDrafts(() => this.render());
        ui.input.oninput = () => this.write(this.chat, { text: ui.input.value });
        ui.input.onkeydown = event => {
            if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
            event.preventDefault();
            ui.composer.requestSubmit();
        };
        ui.composer.onsubmit = reporting(event => (event.preventDefault(), this.submit(this.chat)));
        ui.attach.onclick = async () => this.attach(this.chat, await chooseFiles());
        ui.conversation.ondragover = event => {
            if (event.dataTransfer.types.includes("Files")) event.preventDefault();
        };
        ui.conversation.ondrop = event => {
            if (!event.dataTransfer.files.length) return;
            event.preventDefault();
            this.attach(this.chat, [...event.dataTransfer.files]);
        };
        ui.conversation.onpaste = event => {
            // A spreadsheet or a document puts a picture of the text beside the text, which is what is meant.
            const { files, types } = event.clipboardData;
            if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
            event.preventDefault();
            this.attach(this.chat, [...files]);
        };
        addEventListener("beforeunload", event => this.reading.size && event.preventDefault());
    }

    setWriting(writing) {
        this.writing = writing;
        this.ui.send.hidden = writing;
        this.ui.stop.hidden = !writing;
    }

    focus() {
        // On a phone it would raise the keyboard over the chat.
        if (!matchMedia("(pointer: coarse)").matches) this.ui.input.focus();
    }

    show(chat) {
        this.chat = chat;
        this.ui.input.disabled = this.ui.send.disabled = false;
        this.render();
    }

    render() {
        const { chat, ui: { input } } = this, { text, files } = this.read(chat), isWaiting = this.waiting.has(chat);
        if (input.value !== text) input.value = text;
        input.readOnly = isWaiting;
        growWithText(input);
        const remove = file => () => this.take(chat, "", [file]);
        const dontSend = () => (this.waiting.delete(chat), this.render());
        // Each key renders, and a picture that is made anew would flicker.
        const shown = JSON.stringify([chat, isWaiting, this.readingFor(chat).map(each => each.name),
            files.map(file => [file.name, file.picture, file.text.length])]);
        if (shown === this.shown) return;
        this.shown = shown;
        this.ui.files.replaceChildren(
            ...files.map(file => make(file.picture ? "span.picture" : "span.file", {},
                file.picture ? thumbnail(file) : [icon("attach"), file.name],
                iconButton("close", `Remove ${file.name}`, remove(file)))),
            ...this.readingFor(chat).map(({ name }) => make("span.file.quiet", {}, icon("attach"), `Reading ${name}…`)),
            ...(isWaiting ? [make("button.plain.stops", { type: "button", onclick: dontSend }, "Will be sent once read. Cancel")] : []));
    }

    read(chat) {
        return { text: draft(chatDraft(chat, "text")) ?? "", files: draft(chatDraft(chat, "files")) ?? [] };
    }

    write(chat, parts) {
        for (const [part, value] of Object.entries(parts)) {
            const name = chatDraft(chat, part);
            if (value.length || draft(name)) setDraft(name, value.length ? value : null);
        }
        this.render();
    }

    // Before what the box holds.
    put(chat, text, files) {
        const held = this.read(chat);
        this.write(chat, { text: [text, held.text].filter(Boolean).join("\n"), files: [...files, ...held.files] });
    }

    // Leaves whatever has been added since.
    take(chat, text, files) {
        const held = this.read(chat), left = [...held.files];
        for (const file of files) {
            const at = left.findIndex(each => each.name === file.name && each.text === file.text
                && (each.picture || "") === (file.picture || ""));
            if (at >= 0) left.splice(at, 1);
        }
        const rest = text && held.text.startsWith(text) ? held.text.slice(text.length).replace(/^\n/, "") : held.text;
        this.write(chat, { text: rest, files: left });
    }

    move(from, to) {
        const { text, files } = this.read(from);
        for (const file of this.readingFor(from)) file.chat = to;
        this.put(to, text, files);
        this.write(from, { text: "", files: [] });
    }

    async submit(chat) {
        if (this.writing || this.waiting.has(chat) || this.sending.has(chat)) return;
        if (this.readingFor(chat).length && !await this.waitForFiles(chat)) return;
        const { text, files } = this.read(chat);
        if (!text.trim() && !files.length) return;
        this.sending.add(chat);
        await this.send(chat, text, files).finally(() => this.sending.delete(chat));
    }

    // Gives whether to send: not if that was cancelled, nor without a file that could not be read.
    async waitForFiles(chat) {
        const reads = Promise.all(this.readingFor(chat).map(file => file.done));
        this.waiting.set(chat, reads);
        this.render();
        const allRead = (await reads).every(Boolean);
        if (this.waiting.get(chat) !== reads) return false;
        this.waiting.delete(chat);
        this.render();
        return allRead;
    }

    readingFor(chat) {
        return [...this.reading].filter(file => file.chat === chat);
    }

    attach(chat, chosen) {
        for (const file of chosen) {
            const entry = { chat, name: file.name };
            this.reading.add(entry);
            this.queue = entry.done = this.queue.then(async () => {
                const read = await reporting(post)("attach", file, { name: file.name });
                this.reading.delete(entry);
                this.write(entry.chat, read ? { files: [...this.read(entry.chat).files, read] } : {});
                return read;
            });
        }
        this.render();
        this.focus();
    }
}
