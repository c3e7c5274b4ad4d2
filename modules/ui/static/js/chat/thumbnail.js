// An attached picture, small. It opens at its full size in another tab.

import { make } from "../dom.js";
import { address } from "../server.js";

export function thumbnail({ name, picture }) {
    const path = `pictures/${encodeURIComponent(picture)}`;
    return make("a.thumbnail", { href: address(path), target: "_blank", title: name },
        make("img", { src: address(path, { thumbnail: true }), alt: name }));
}
