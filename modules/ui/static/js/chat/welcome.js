// What an empty chat shows: a greeting, or the way to a first model.

import { make } from "../dom.js";
import { showJobs } from "../jobs.js";
import { openTab, refreshStatus, reporting, watchStatus } from "../page.js";
import { post } from "../server.js";

const MOST_OFFERED = 4;

export function mountWelcome(element) {
    const words = element.appendChild(make("div")), jobs = element.appendChild(make("div.jobs"));
    watchStatus(status => {
        const shown = status.model ? [] : status.jobs.filter(job => ["running", "failed"].includes(job.state));
        showJobs(jobs, shown);
        words.replaceChildren(...content(status, shown.some(job => job.state === "running")).filter(Boolean));
    });
}

function content(status, working) {
    const say = (title, text) => [make("h2", {}, title), make("p", {}, text)];
    if (status.state === "offline") return say("Offline", status.status);
    if (status.model) {
        return [
            ...say("What shall we talk about?", `${status.model.name} is running on this machine.`),
            status.contextNote && make("small.cut", {}, status.contextNote),
        ];
    }
    if (working || status.state === "loading") return say("Getting the model ready", "This page updates by itself.");
    if (!status.admin) return say("No model is loaded", "Loading one needs the admin key; see the Models tab.");
    const offer = (label, name, kind) =>
        make(`button.button${kind}`, { onclick: reporting(() => post("first-model", { name }).then(refreshStatus)) }, label);
    const others = make("button.plain", { onclick: () => openTab("Models") }, "Choose another model");
    if (!status.local.length) {
        return [
            ...say("Start with a small model", "A 700 MB download that answers quickly on any CPU."),
            make("div.offers", {}, offer(`Download ${status.recommended.split("/")[1]}`, null, ".primary"), others),
        ];
    }
    return [
        ...say("Choose a model", status.state === "failed" ? status.status : "These are on this machine."),
        make("div.offers", {}, status.local.slice(0, MOST_OFFERED).map(name => offer(name, name, "")), others),
    ];
}
