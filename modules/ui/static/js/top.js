// The top bar: the model and its state, and who is signed in. It also applies the theme.

import { mendControls } from "./controls.js";
import { make } from "./dom.js";
import { saveDrafts } from "./drafts.js";
import { openTab, watchStatus } from "./page.js";
import { address } from "./server.js";

const WORDS = { empty: "No model", loading: "Loading…", idle: "Idle", failed: "Failed", offline: "Offline" };

export function mount(element) {
    mendControls();
    const pill = make("button.pill", { id: "model", onclick: () => openTab("Models") });
    const leave = make("a.quiet", { href: "logout", hidden: true }, "Sign out");
    leave.onclick = event => {
        event.preventDefault();
        saveDrafts().then(() => location.assign(leave.href));
    };
    const brand = make("h1", {}, make("img", { src: address("static/logo.svg"), alt: "" }), "halfbyte");
    element.append(make("header", {}, brand, make("div", { role: "status" }, pill), leave));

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
        leave.hidden = !status.signedIn;
        leave.title = status.user ? `Signed in as ${status.user}` : "";
        theme = status.theme ?? theme;
        applyTheme();
    });
}
