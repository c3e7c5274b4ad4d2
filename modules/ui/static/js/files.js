// Choosing files to send to the server, and saving those that it sends.

import { counted, make } from "./dom.js";
import { refreshStatus, tell } from "./page.js";
import { address, post } from "./server.js";

export function chooseFiles() {
    return new Promise(resolve => {
        const input = make("input", { type: "file", multiple: true, hidden: true });
        input.onchange = input.oncancel = () => {
            resolve([...input.files]);
            input.remove();
        };
        document.body.append(input);
        input.click();
    });
}

// Gives the name or id of the last thing imported, or "". One bad file does not stop the others.
export async function importFiles(kind) {
    const keys = [], faults = [], notes = [];
    for (const file of await chooseFiles()) {
        try {
            const { key, unused } = await post(`import/${kind}`, file, { name: file.name });
            keys.push(key);
            if (unused?.length) notes.push(`Not used from ${file.name}: ${unused.join(", ")}`);
        } catch (error) {
            faults.push(error.message);
        }
    }
    const done = keys.length ? [`Imported ${counted(keys.length, "file")}`] : [];
    if (keys.length || faults.length) tell([...done, ...faults, ...notes].join("\n"), { failed: faults.length > 0 });
    refreshStatus();
    return keys.at(-1) ?? "";
}

export function download(path, query) {
    make("a", { href: address(path, query), download: "" }).click();
}

export function exportFile(kind, name) {
    download(`export/${kind}`, { name });
}
