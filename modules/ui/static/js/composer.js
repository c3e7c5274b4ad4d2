// The box where a message is typed, and its attachments.

import { growWithText, icon, iconButton, make } from "./dom.js";
import { chooseFiles } from "./files.js";
import { reporting } from "./page.js";
import { post } from "./server.js";

export class Composer {
    // `send(text, files)` throws if the message was not stored, and it then comes back to the box.
    constructor(ui, send) {
        Object.assign(this, { ui, files: [], reading: Promise.resolve(), writing: false });
        this.fill(sessionStorage.getItem("typed") ?? "", []);
        ui.input.disabled = ui.send.disabled = false;
        ui.input.oninput = () => this.fill(ui.input.value, this.files);
        ui.input.onkeydown = event => {
            if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
            event.preventDefault();
            ui.composer.requestSubmit();
        };
        ui.composer.onsubmit = reporting(async event => {
            event.preventDefault();
            await this.reading;
            const text = ui.input.value, files = this.files;
            if (this.writing || !(text.trim() || files.length)) return;
            this.fill("", []);
            await send(text, files).catch(error => {
                this.putBack(text, files);
                throw error;
            });
        });
        ui.attach.onclick = async () => this.attach(await chooseFiles());
        ui.conversation.ondragover = event => {
            if (event.dataTransfer.types.includes("Files")) event.preventDefault();
        };
        ui.conversation.ondrop = event => {
            if (!event.dataTransfer.files.length) return;
            event.preventDefault();
            this.attach([...event.dataTransfer.files]);
        };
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

    putBack(text, files) {
        this.fill([text, this.ui.input.value].filter(Boolean).join("\n"), [...files, ...this.files]);
    }

    fill(text, files) {
        const { input } = this.ui;
        if (input.value !== text) input.value = text;
        growWithText(input);
        this.files = files;
        this.ui.files.replaceChildren(...files.map(file => make("span.file", {}, icon("attach"), file.name,
            iconButton("close", `Remove ${file.name}`, () => this.fill(input.value, files.filter(each => each !== file))))));
        sessionStorage.setItem("typed", text.slice(0, 1e6)); // within the browser's quota
    }

    attach(chosen) {
        for (const file of chosen) {
            this.reading = this.reading.then(reporting(async () => {
                const read = await post("attach", file, { name: file.name });
                this.fill(this.ui.input.value, [...this.files, read]);
            }));
        }
        this.focus();
    }
}
