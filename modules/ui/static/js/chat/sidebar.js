// The list of chats: search, rename, export, delete, the trash, import.

import { iconButton, make } from "../dom.js";
import { download, importFiles } from "../files.js";
import { reporting, tell } from "../page.js";
import { get, post } from "../server.js";

const PAGE = 100;
const DAY = 86400e3;

export class Sidebar {
    // `open(id)` shows a chat, or a new one for null.
    constructor(ui, open) {
        Object.assign(this, { ui, open, current: null, limit: PAGE, asked: 0, shown: "", inTrash: false });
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
        addEventListener("keydown", event => this.menu && this.menuKey(event));
        ui.trash.onclick = reporting(() => this.showTrash(true));
        ui.leaveTrash.onclick = reporting(() => this.showTrash(false));
    }

    async refresh(current = this.current) {
        this.current = current;
        const asked = ++this.asked, search = this.ui.search.value, { inTrash } = this;
        const chats = await get("chats", { search, limit: this.limit, deleted: inTrash });
        const shown = JSON.stringify([chats, current, search, inTrash]);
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
        const none = inTrash ? "The trash is empty." : "Your chats will be here.";
        if (!rows.length) rows.push(make("p.quiet", {}, search ? "No chat matches." : none));
        const open = this.menu?.parentNode.chat;
        this.closeMenu();
        this.ui.chats.replaceChildren(...rows);
        const row = open && !inTrash && rows.find(each => each.chat?.id === open.id);
        if (row) this.openMenu(row.chat, row);
    }

    showTrash(inTrash) {
        const { trash, leaveTrash } = this.ui;
        this.inTrash = trash.hidden = inTrash;
        leaveTrash.hidden = !inTrash;
        (inTrash ? leaveTrash : trash).focus();
        return this.refresh();
    }

    row(chat) {
        const more = chat.deleted
            ? iconButton("restore", `Restore ${chat.title}`, reporting(() => this.restore(chat)))
            : iconButton("more", "Chat options", () => this.openMenu(chat, row));
        more.classList.toggle("more", !chat.deleted);
        const row = make("div.entry", { chat, "aria-current": chat.id === this.current },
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

    menuKey(event) {
        const items = [...this.menu.children], step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
        if (event.key === "Escape") {
            this.menu.previousSibling.focus();
            this.closeMenu();
        } else if (step) {
            event.preventDefault();
            items.at((items.indexOf(document.activeElement) + step) % items.length).focus();
        }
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
            // If this fails, the box stays with what was typed.
            if (![chat.title, ""].includes(input.value.trim())) await post(`chats/${chat.id}/title`, { title: input.value });
            Object.assign(this, { renaming: false, shown: "" });
            await (chat.id === this.current ? this.open(chat.id, { stay: true }) : this.refresh());
        });
        this.renaming = true;
        row.replaceChildren(input);
        input.focus();
        input.select();
    }

    async delete(chat) {
        await post(`chats/${chat.id}/deleted`, { deleted: true });
        tell(`Deleted “${chat.title}”`, { undo: () => this.restore(chat) });
        await (chat.id === this.current ? this.open(null, { stay: true }) : this.refresh());
    }

    async restore(chat) {
        await post(`chats/${chat.id}/deleted`, { deleted: false });
        await this.showTrash(false);
        await this.open(chat.id);
    }
}

function period(chat) {
    if (chat.deleted) return "Trash: each stays for seven days";
    const age = new Date().setHours(0, 0, 0, 0) - 1000 * chat.updated;
    if (age <= 0) return "Today";
    if (age <= DAY) return "Yesterday";
    if (age <= 7 * DAY) return "This week";
    return new Date(1000 * chat.updated).toLocaleDateString("en", { month: "long", year: "numeric" });
}
