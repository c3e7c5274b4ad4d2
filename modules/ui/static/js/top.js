// The top bar: the model and its state, and who is signed in. It also applies the theme.

import { mendControls } from "./controls.js";
import { make } from "./dom.js";
import { saveDrafts } from "./drafts.js";
import { openTab, refreshStatus, reporting, tell, watchStatus } from "./page.js";
import { address, post } from "./server.js";

const WORDS = { empty: "No model", loading: "Loading…", idle: "Idle", failed: "Failed", offline: "Offline" };

export function mount(element) {
    mendControls();
    const pill = make("button.pill", { id: "model", onclick: () => openTab("Models") });
    const leave = make("a.quiet", { href: "logout", hidden: true }, "Sign out");
    leave.onclick = event => {
        event.preventDefault();
        saveDrafts().then(() => location.assign(leave.href));
    };
    const adapter = make("select.pill", { id: "adapter", hidden: true, ariaLabel: "Adapter" });
    let adapters = "";  // as shown, since drawing them again would close an open list
    adapter.onchange = reporting(async () => {
        const name = adapter.value;
        try {
            await post("adapter", { name });
            tell(name ? `The chat now uses the adapter ${name}` : "The chat now uses no adapter");
        } catch (error) {
            adapter.value = adapter.dataset.chosen;
            throw error;
        }
        await refreshStatus();
    });
    const brand = make("h1", {}, make("img", { src: address("static/logo.svg"), alt: "" }), "halfbyte");
    element.append(make("header", {}, brand, make("div", { role: "status" }, pill), adapter, leave));

    const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
    let theme = "system";
    function applyTheme() {
        const wanted = theme === "system" ? new URLSearchParams(location.search).get("__theme") : theme;
        document.body.classList.toggle("dark", wanted === "dark" || (wanted !== "light" && systemIsDark.matches));
    }
    systemIsDark.addEventListener("change", applyTheme);

    watchStatus(status => {
        const model = status.state === "offline" ? null : status.model;
        pill.dataset.state = status.state;
        pill.title = model ? `${status.status} (${model.summary})` : status.status;
        const isInName = model?.name.toUpperCase().includes(model.precision);  // as in a GGUF's
        const note = model && (WORDS[status.state] ?? (isInName ? "" : model.precision));
        pill.replaceChildren(
            make("span.name", {}, model?.name ?? WORDS[status.state]),
            note ? make("span.quiet", {}, note) : "");
        const names = model ? [...new Set([...status.adapters, status.adapter].filter(Boolean))] : [];
        if (adapters !== (adapters = JSON.stringify([names, status.adapter]))) {
            adapter.replaceChildren(new Option("No adapter", ""), ...names.map(name => new Option(name, name)));
            adapter.value = adapter.dataset.chosen = status.adapter ?? "";
        }
        adapter.hidden = !names.length;
        adapter.disabled = !status.admin;
        adapter.title = status.admin ? "The LoRA adapter that the chat uses" : "Changing it needs the admin key";
        leave.hidden = !status.signedIn;
        leave.title = status.user ? `Signed in as ${status.user}` : "";
        theme = status.theme ?? theme;
        applyTheme();
    });
}
