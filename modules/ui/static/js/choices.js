// A list that the server renders. A click on an element with a data-name is a "select" event, with its
// data-action. One with a data-confirm asks that question first.

export function mount(element, trigger) {
    element.addEventListener("click", event => {
        const chosen = event.target.closest("[data-name]");
        if (!chosen) return;
        const { name, action, confirm: question } = chosen.dataset;
        if (!question || confirm(question)) trigger("select", { name, action });
    });
}
