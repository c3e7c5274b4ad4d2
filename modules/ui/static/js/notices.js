// Shows what a Gradio callback has to say.

import { refreshStatus, tell } from "./page.js";

export function mount(element, trigger, props, watch) {
    watch("value", () => {
        const { text, failed } = JSON.parse(props.value);
        if (text) tell(text, { failed });
        refreshStatus();
    });
}
