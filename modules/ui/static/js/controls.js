// How the keyboard and the mouse behave in every tab, Gradio's controls included.

const REPEATABLE = ".stepper button, [role=tab]";
const HAS_OWN_ESCAPE = ".editor, .entry input, input[aria-expanded=true], [type=search]:not(:placeholder-shown)";

export function mendControls() {
    const before = (type, listener) => addEventListener(type, listener, { capture: true });
    before("click", ignoreSecondClick);
    before("keydown", event => {
        if (event.isComposing) return;
        if (event.key === "Escape" && !event.repeat) escape(event.target);
        if (event.key === "Enter") enter(event);
    });
    // Gradio would show a typed number cut to its slider's range, though the whole of it was saved.
    before("blur", event => event.target.matches?.("[data-testid=number-input]") && event.stopPropagation());
}

// The second half of a double click would act again, or on the button that has taken the first one's place.
function ignoreSecondClick(event) {
    if (event.detail > 1 && event.target.closest("button") && !event.target.closest(REPEATABLE)) cancel(event);
}

// Presses the button on show that has the class "stops", or else "closes".
function escape(target) {
    if (target.closest(HAS_OWN_ESCAPE) || document.querySelector("dialog[open], .menu")) return;
    document.querySelector(".notice.failed")?.remove();
    const shown = kind => [...document.querySelectorAll(kind)].find(each => each.offsetWidth);
    (shown(".stops") ?? shown(".closes"))?.click();
}

function enter(event) {
    const { target } = event;
    if (event.repeat && target.closest("button") && !target.closest(REPEATABLE)) return cancel(event);
    // Gradio reports a choice in a list as "select" only if the mouse made it.
    const option = document.getElementById(target.getAttribute("aria-activedescendant"));
    if (option && target.matches("[aria-expanded=true]")) {
        cancel(event);
        option.dispatchEvent(new MouseEvent("mousedown", { bubbles: true, cancelable: true }));
    }
}

function cancel(event) {
    event.preventDefault();
    event.stopImmediatePropagation();
}
