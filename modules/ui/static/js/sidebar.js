// The list of chats: search, rename, export, delete with undo, import.

import { iconButton, make } from "./dom.js";
import { download, importFiles } from "./files.js";
import { reporting, tell } from "./page.js";
import { get, post } from "./server.js";

const PAGE = 100;
const DAY = 86400e3;

export class Sidebar {
    // `open(id)` shows a chat, or a new one for null.
    constructor(ui, open) {
        Object.assign(this, { ui, open, current: null, limit: PAGE, asked: 0, shown: "" });
        let timer;
        ui.search.oninput = () => {
            clearTimeout(timer);
            timer = setTimeout(reporting(() => this.refresh()), 150);
        };
        ui.importChats.onclick = async () => {
            const id = await importFiles("chat");
            if (id) open(id);
        };
        addEventListener("click", event => event.target.closest(".menu, .more") || this.closeMenu());
        addEventListener("keydown", event => event.key === "Escape" && this.closeMenu());
    }

    async refresh(current = this.current) {
        this.current = current;
        const asked = ++this.asked, search = this.ui.search.value;
        const chats = await get("chats", { search, limit: this.limit });
        const shown = JSON.stringify([chats, current, search]);
        if (asked !== this.asked || shown === this.shown || this.renaming) return;
        this.shown = shown;
        const rows = chats.flatMap((chat, index) => {
            const starts = index === 0 || period(chat) !== period(chats[index - 1]);
            return starts ? [make("h3", {}, period(chat)), this.row(chat)] : [this.row(chat)];
        });
        if (chats.length === this.limit) {
            const onclick = reporting(() => ((this.limit += 3 * PAGE), this.refresh()));
            rows.push(make("button.plain", { onclick }, "Show older chats"));
        }
        if (!rows.length) rows.push(make("p.quiet", {}, search ? "No chat matches." : "Your chats will be here."));
        this.ui.chats.replaceChildren(...rows);
    }

    row(chat) {
        const more = iconButton("more", "Chat options", () => this.openMenu(chat, row));
        more.classList.add("more");
        const row = make("div.entry", { "aria-current": chat.id === this.current },
            make("button.title", { title: chat.title, onclick: () => this.open(chat.id) }, chat.title), more);
        return row;
    }

    openMenu(chat, row) {
        const wasOpen = this.menu?.parentNode === row;
        this.closeMenu();
        if (wasOpen) return;
        const item = (label, action) =>
            make("button", { role: "menuitem", onclick: reporting(() => (this.closeMenu(), action())) }, label);
        this.menu = row.appendChild(make("div.menu", { role: "menu" },
            item("Rename", () => this.rename(chat, row)),
            item("Export as Markdown", () => download(`chats/${chat.id}/export.md`)),
            item("Export as JSON", () => download(`chats/${chat.id}/export.json`)),
            item("Delete", () => this.delete(chat))));
        this.menu.scrollIntoView({ block: "nearest" });
        this.menu.firstChild.focus();
    }

    closeMenu() {
        this.menu?.remove();
        this.menu = null;
    }

    rename(chat, row) {
        const input = make("input", { value: chat.title, "aria-label": "Chat title" });
        input.onkeydown = event => {
            if (event.key === "Escape") input.value = chat.title;
            if (["Enter", "Escape"].includes(event.key) && !event.isComposing) input.blur();
        };
        input.onblur = reporting(async () => {
            Object.assign(this, { renaming: false, shown: "" });
            if (input.value.trim()) await post(`chats/${chat.id}/title`, { title: input.value });
            await (chat.id === this.current ? this.open(chat.id, { stay: true }) : this.refresh());
        });
        this.renaming = true;
        row.replaceChildren(input);
        input.focus();
        input.select();
    }

    async delete(chat) {
        const mark = deleted => post(`chats/${chat.id}/deleted`, { deleted });
        await mark(true);
        tell(`Deleted “${chat.title}”`, { undo: () => mark(false).then(() => this.open(chat.id)) });
        await (chat.id === this.current ? this.open(null, { stay: true }) : this.refresh());
    }
}

function period(chat) {
    const age = new Date().setHours(0, 0, 0, 0) - 1000 * chat.updated;
    if (age <= 0) return "Today";
    if (age <= DAY) return "Yesterday";
    if (age <= 7 * DAY) return "This week";
    return new Date(1000 * chat.updated).toLocaleDateString("en", { month: "long", year: "numeric" });
}
