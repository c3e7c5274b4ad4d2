// Progress bars for downloads, loads and conversions, each with its Cancel.

import { make } from "./dom.js";
import { refreshStatus, reporting, watchStatus } from "./page.js";
import { post } from "./server.js";

// Rows are kept and changed in place, so that a click on Cancel is never lost to an update.
// With `replace`, a download that found a damaged copy offers to replace it.
export function showJobs(list, jobs, replace = null) {
    for (const row of [...list.children]) if (!jobs.some(job => job.id === row.job)) row.remove();
    for (const job of jobs) {
        const row = [...list.children].find(each => each.job === job.id) ?? list.appendChild(newRow(job));
        const [title, note, progress, cancel] = row.children;
        const running = job.state === "running";
        const known = running && job.fraction !== null;
        row.dataset.state = job.state;
        title.textContent = job.title;
        note.textContent = (job.note || "Working…") + (known ? ` · ${Math.floor(100 * job.fraction)}%` : "");
        progress.hidden = !running;
        if (known) progress.value = job.fraction;
        else progress.removeAttribute("value");
        cancel.textContent = running ? "Cancel" : "Dismiss";
        if (replace && job.replacement && !row.querySelector(".replace")) {
            row.append(make("button.button.replace", { onclick: () => replace(job.replacement) }, "Replace"));
        }
    }
}

function newRow(job) {
    const onclick = reporting(() => post(`jobs/${job.id}/cancel`).then(refreshStatus));
    return make("div.job", { job: job.id },
        make("b"), make("p"), make("progress", { "aria-label": job.title }), make("button.button", { onclick }));
}

// In the Models tab. A "submit" event asks for the models to be listed again, and "select" for a replacement.
export function mount(element, trigger) {
    const list = element.appendChild(make("div.jobs"));
    const summary = status => [status?.state, status?.model?.summary, status?.pooled, status?.jobsEnded].join();
    function replace(name) {
        const question = `Download ${name} again?\n\nIts folder or GGUF is replaced once the new one is whole.`;
        if (confirm(question)) trigger("select", { name });
    }
    watchStatus((status, previous) => {
        showJobs(list, status.jobs, replace);
        const newest = status.jobs.at(-1)?.id;
        if (newest > (previous?.jobs.at(-1)?.id ?? 0)) list.scrollTop = list.scrollHeight;
        if (previous && status.state !== "offline" && summary(status) !== summary(previous)) trigger("submit");
    });
}
