// Calls to the routes under /ui/.

export function address(path, query = {}) {
    const url = new URL(`../../${path}`, import.meta.url);
    url.search = new URLSearchParams(query);
    return url.href;
}

async function send(path, query, body) {
    const isFile = body instanceof Blob;
    const options = body === undefined ? {} : {
        method: "POST",
        body: isFile ? body : JSON.stringify(body),
        headers: { "Content-Type": isFile ? "application/octet-stream" : "application/json" },
    };
    const response = await fetch(address(path, query), options).catch(() => {
        throw new Error("The server cannot be reached");
    });
    if (response.status === 401) location.reload(); // to the login page
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({}));
    const message = error?.message ?? error ?? `The server answered with status ${response.status}`;
    throw Object.assign(new Error(message), { status: response.status });
}

export async function get(path, query) {
    return (await send(path, query)).json();
}

export async function post(path, body = {}, query = {}) {
    return (await send(path, query, body)).json();
}

// Each line of a streamed answer, as it comes.
export async function* lines(path, body) {
    const reader = (await send(path, {}, body)).body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ;) {
        const { value, done } = await reader.read().catch(() => {
            throw new Error("The connection to the server was lost");
        });
        if (done) return;
        const whole = (rest + value).split("\n");
        rest = whole.pop();
        for (const line of whole) yield JSON.parse(line);
    }
}
