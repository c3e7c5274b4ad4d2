// Calls to the routes under /ui/.

const LOST = "The connection to the server was lost";

export function address(path, query = {}) {
    const url = new URL(`../../${path}`, import.meta.url);
    url.search = new URLSearchParams(query);
    return url.href;
}

const headers = {};

// From then on the server refuses this page's requests if another account has signed in.
export function keepToAccount(user) {
    headers["X-Halfbyte-User"] ??= encodeURIComponent(user ?? "");
}

async function send(path, query, body, options) {
    const isFile = body instanceof Blob;
    const request = body === undefined ? { headers } : {
        method: "POST",
        body: isFile ? body : JSON.stringify(body),
        headers: { ...headers, "Content-Type": isFile ? "application/octet-stream" : "application/json" },
    };
    const response = await fetch(address(path, query), { ...request, ...options }).catch(() => {
        throw new Error("The server cannot be reached");
    });
    if (response.status === 401) location.reload(); // to the login page, or to the other account's
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({}));
    const message = error?.message ?? error ?? `The server answered with status ${response.status}`;
    throw Object.assign(new Error(message), { status: response.status });
}

export async function get(path, query) {
    return (await send(path, query)).json();
}

export async function post(path, body = {}, query = {}, options = {}) {
    return (await send(path, query, body, options)).json();
}

// Each line of a streamed answer, as it comes.
export async function* lines(path, body) {
    const reader = (await send(path, {}, body)).body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ;) {
        const { value, done } = await reader.read().catch(() => {
            throw new Error(LOST);
        });
        if (done) return;
        const whole = (rest + value).split("\n");
        rest = whole.pop();
        for (const line of whole) yield JSON.parse(line);
    }
}

// The same over a WebSocket, which takes none of the six connections that a browser allows a host.
export async function* socketLines(path) {
    const socket = new WebSocket(address(path).replace(/^http/, "ws"));
    const events = new ReadableStream({ start: queue => (socket.onmessage = socket.onclose = event => queue.enqueue(event)) });
    try {
        for (let reader = events.getReader(), isFirst = true; ; isFirst = false) {
            const { value: event } = await reader.read();
            if (event.type === "message") yield JSON.parse(event.data);
            else if (event.code === 1000) return;
            else if (isFirst) return yield* lines(path); // a proxy may pass no sockets
            else throw new Error(LOST);
        }
    } finally {
        socket.close();
    }
}
