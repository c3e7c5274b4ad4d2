// The Chat tab. The server holds every chat; this shows one, and follows the replies that are being written.

import { Composer } from "./composer.js";
import { bar, counted, make, parts, showProgress } from "../dom.js";
import { draftsReady } from "../drafts.js";
import { grow, keepingFocus, messageElement } from "./message.js";
import { reporting, tell, watchStatus, whenShown } from "../page.js";
import { get, post, socketLines } from "../server.js";
import { Sidebar } from "./sidebar.js";
import { mountWelcome } from "./welcome.js";

export function mount(element) {
    const ui = parts(element);
    reporting(() => draftsReady.then(() => new Chat(ui).start()))();
}

class Chat {
    constructor(ui) {
        this.ui = ui;
        this.chat = { id: null, messages: [] };
        this.elements = new Map(); // by what each shows, so that an unchanged message is left alone
        this.replies = new Map(); // by chat: the reply so far, of each that is being followed
        this.queue = Promise.resolve();
        this.opening = 0; // chats that have been clicked and are not shown yet
        this.acting = new Set(); // the changes that are under way
        this.meters = 0; // how often it has been asked for
        this.newChat = {}; // its character and greeting, as they were last shown
        this.pinned = true; // to the end, until the reader scrolls up
        this.sidebar = new Sidebar(ui, reporting((id, options) => this.open(id, options)));
        this.composer = new Composer(ui, (...message) => this.send(...message));
        this.act = reporting((...values) => this.change(...values));
    }

    async start() {
        const { ui } = this, refresh = () => this.refresh();
        mountWelcome(ui.welcome);
        ui.newChat.onclick = reporting(() => this.open(null));
        addEventListener("halfbyte-new-chat", ui.newChat.onclick);
        ui.menu.onclick = ui.shade.onclick = () => ui.root.classList.toggle("toggled");
        ui.stop.onclick = reporting(() => post(`chats/${this.chat.id}/stop`));
        ui.earlier.onclick = reporting(() => this.inTurn(() => this.showEarlier()));
        ui.showPrompt.onclick = reporting(() => this.showPrompt());
        ui.character.onchange = reporting(() => this.ask(() => post("draft", { character: ui.character.value })));
        ui.dialog.addEventListener("click", event => event.target === ui.dialog && ui.dialog.close());
        this.keepScrolled();
        whenShown(ui.root, refresh);
        watchStatus((status, previous) => {
            this.contextSize = status.model?.context;
            ui.meter.title = ["How much of the context this chat fills", status.contextNote].filter(Boolean).join(". ");
            if (previous?.state === "offline") refresh();
            else this.showMeter();
        });
        await this.ask(async () => {
            const last = sessionStorage.getItem("chat") ?? (await get("chats", { limit: 1 }))[0]?.id;
            return this.fetch(last);
        });
        this.composer.focus();
    }

    // Requests go one at a time, so that each acts on the chat that the one before has left.
    inTurn(task) {
        const result = this.queue.then(task);
        this.queue = result.catch(() => {});
        return result;
    }

    ask(request) {
        return this.inTurn(async () => this.show(await request()));
    }

    async fetch(id) {
        try {
            if (id) return await get(`chats/${id}`);
        } catch (error) {
            if (error.status !== 404) throw error;
        }
        if (id) this.composer.move(id, null); // the chat has gone, but not what was typed for it
        return post("draft", { greeting: this.chat.id ? 1 : this.newChat.greeting });
    }

    // Quiet if it fails, since the top bar says when the server is away.
    refresh() {
        return this.ask(() => this.fetch(this.chat.id)).catch(() => {});
    }

    // A refusal often means that another tab has changed the chat, so it is shown afresh.
    submit(request) {
        return this.inTurn(request).catch(error => {
            this.refresh();
            throw error;
        });
    }

    async open(id, { stay = false } = {}) {
        if (!stay && matchMedia("(max-width: 800px)").matches) this.ui.root.classList.remove("toggled");
        // What is typed from this moment belongs to that chat.
        this.opening++;
        this.composer.show(id);
        if (id !== this.chat.id) this.composer.setWriting(false);
        if (!stay) this.composer.focus();
        await this.ask(() => this.fetch(id)).finally(() => --this.opening || this.showComposer());
    }

    // Another chat may be on show by the time that the message's files have been read.
    send(id, text, files) {
        return this.submit(async () => {
            const chat = await post("send", { ...(id ? { chat: id } : this.newChat), text, files });
            this.composer.take(id, text, files);
            if (this.chat.id === id) {
                if (!id && !this.opening) this.composer.move(null, chat.id);
                this.pinned = true;
                this.show(chat);
            } else {
                if (chat.writing) this.follow(chat.id, chat.writing);
                this.sidebar.refresh().catch(() => {});
            }
        });
    }

    async change(action, message, text = "", id = this.chat.id) {
        const key = [id, action, message].join();
        if (this.acting.has(key)) return false;
        this.acting.add(key);
        const request = () => id ? post(`chats/${id}`, { action, message, text }) : post("draft", { greeting: message });
        const { removed } = await this.submit(async () => this.show(await request())).finally(() => this.acting.delete(key));
        if (removed) {
            const typed = removed.role === "user" ? [removed.content, removed.attachments] : ["", []];
            this.composer.put(id, ...typed);
            const undo = async () => (await this.change("choose", removed.id, "", id)) && this.composer.take(id, ...typed);
            tell(removed.role === "user" ? "Removed the last turn" : "Removed this version of the reply", { undo });
        }
        return true;
    }

    show(chat) {
        const { ui } = this;
        if (chat.id === this.chat.id) {
            // The server sends the last messages only. Earlier ones that are on show stay.
            const kept = Math.max(0, this.chat.messages.findIndex(each => each.id === chat.messages[0]?.id));
            chat.messages.unshift(...this.chat.messages.slice(0, kept));
            chat.earlier -= kept;
        } else {
            this.pinned = true;
            ui.meter.replaceChildren();
        }
        this.chat = chat;
        if (!chat.id) this.newChat = { character: chat.character ?? "", greeting: chat.messages[0]?.id };
        sessionStorage.setItem("chat", chat.id ?? "");
        ui.title.textContent = chat.title;
        ui.showPrompt.hidden = !chat.id;
        ui.character.hidden = !chat.characters?.length;
        ui.character.replaceChildren(...["", ...(chat.characters ?? [])].map(name =>
            make("option", { value: name, selected: name === (chat.character ?? "") }, name || "No character")));
        this.showMessages();
        if (!this.opening) this.showComposer();
        if (chat.writing) this.follow(chat.id, chat.writing);
        this.showMeter();
        this.sidebar.refresh(chat.id).catch(() => {});
        return chat;
    }

    showComposer() {
        this.composer.show(this.chat.id);
        this.composer.setWriting(Boolean(this.chat.writing));
    }

    showMessages() {
        const { ui, chat } = this, before = this.elements;
        const wasOpen = this.growing?.querySelector(".reasoning").open;
        this.elements = new Map(chat.messages.map((message, index) => {
            const isLast = index === chat.messages.length - 1;
            const key = JSON.stringify([chat.id, chat.character, isLast, message.writing ? message.id : message]);
            return [key, before.get(key) ?? messageElement(message, chat, isLast, this.act)];
        }));
        const elements = [...this.elements.values()];
        keepingFocus(ui.log, () => this.composer.focus(), () => {
            for (const [key, element] of before) if (!this.elements.has(key)) element.remove();
            elements.forEach((element, index) => {
                if (ui.log.children[index] !== element) ui.log.insertBefore(element, ui.log.children[index] ?? null);
            });
        });
        if (wasOpen) elements.at(-1)?.querySelector(".reasoning")?.setAttribute("open", "");
        this.growing = elements[chat.messages.findIndex(message => message.writing)];
        ui.log.classList.toggle("writing", Boolean(chat.writing));
        ui.welcome.hidden = elements.length > 0;
        ui.earlier.hidden = !chat.earlier;
        ui.earlier.textContent = `Show earlier (${counted(chat.earlier, "message")})`;
    }

    async showEarlier() {
        const { chat, ui: { scroller } } = this;
        const page = await get(`chats/${chat.id}`, { before: chat.messages[0].id });
        const fromEnd = scroller.scrollHeight - scroller.scrollTop;
        Object.assign(chat, { earlier: page.earlier, messages: [...page.messages, ...chat.messages] });
        this.pinned = false;
        this.showMessages();
        scroller.scrollTop = scroller.scrollHeight - fromEnd;
    }

    // It goes on while another chat is shown, since a reply that no page follows is stopped.
    async follow(id, message) {
        const known = this.replies.get(id);
        if (known?.message === message) {
            if (this.growing && known.blocks.length) grow(this.growing, { ...known, keep: 0 });
            this.showReading(known);
            return;
        }
        const reply = { message, blocks: [] };
        this.replies.set(id, reply);
        try {
            for await (const change of socketLines(`chats/${id}/reply`)) {
                if (change.unsaved) {
                    tell(change.unsaved, { failed: true }); // the text stays on show, to be copied
                    break;
                }
                if (change.chat) {
                    this.replies.delete(id);
                    // Something that was asked for meanwhile may have made this stale.
                    return await this.inTurn(() => this.chat.writing === message && this.show(change.chat));
                }
                if ("progress" in change) {
                    this.showReading(Object.assign(reply, change));
                    continue;
                }
                Object.assign(reply, change, { blocks: [...reply.blocks.slice(0, change.keep), ...change.blocks] });
                if (this.chat.writing === message && this.growing) grow(this.growing, change);
            }
        } catch (error) {
            tell(error.message, { failed: true });
            setTimeout(() => this.refresh(), 1000);
        }
        this.replies.delete(id);
        if (this.chat.id === id) this.composer.setWriting(false);
    }

    showReading({ message, progress }) {
        if (this.chat.writing === message && this.growing) showProgress(this.growing.querySelector(".reading"), progress);
    }

    async showMeter() {
        const { id } = this.chat, size = this.contextSize, asked = ++this.meters;
        const used = id && size ? await get(`chats/${id}/context`).catch(() => null) : null;
        if (asked !== this.meters) return;
        const words = used && `${used.toLocaleString("en")} / ${counted(size, "token")}`;
        this.ui.meter.replaceChildren(...(used ? [bar(used / size), words] : []));
    }

    async showPrompt() {
        const reply = this.chat.messages.findLast(message => message.role === "assistant");
        const prompt = reply && await get(`chats/${this.chat.id}/prompt`, { message: reply.id });
        if (!prompt) return tell("This reply has no prompt on record");
        this.ui.prompt.textContent = prompt;
        this.ui.dialog.showModal();
    }

    keepScrolled() {
        const { scroller, log } = this.ui;
        let lastTop = 0;
        scroller.onscroll = () => {
            const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
            this.pinned = atEnd || (this.pinned && scroller.scrollTop >= lastTop);
            lastTop = scroller.scrollTop;
        };
        const observer = new ResizeObserver(() => this.pinned && (scroller.scrollTop = scroller.scrollHeight));
        observer.observe(log);
        observer.observe(scroller);
    }
}
