// A list that the server renders. A click on an element with a data-name is a "select" event.

export function mount(element, trigger) {
    element.addEventListener("click", event => {
        const chosen = event.target.closest("[data-name]");
        if (chosen) trigger("select", { name: chosen.dataset.name });
    });
}
