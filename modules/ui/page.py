"""The frame of the page: its theme, its top bar and its tabs."""

from typing import Any

import gradio as gr
from fastapi import FastAPI

from halfbyte.modules.ui.routes.app import STATIC
from halfbyte.modules.ui.tabs.callbacks import Callbacks, widget
from halfbyte.modules.ui.tabs.characters import CharactersTab
from halfbyte.modules.ui.tabs.compare import CompareTab
from halfbyte.modules.ui.tabs.models import ModelsTab
from halfbyte.modules.ui.tabs.settings import SettingsTab
from halfbyte.modules.ui.visitor import Site

ICON = '<link rel="icon" href="ui/static/logo.svg">'  # /favicon.ico may be a proxy's
SCRIPTS = {"Chat": "chat/chat", "Notebook": "notebook"}
FORMS = {"Compare": CompareTab, "Characters": CharactersTab, "Models": ModelsTab, "Settings": SettingsTab}


def create_page(site: Site) -> FastAPI:
    """Call it on the engine's event loop, and run the app's lifespan there."""
    with gr.Blocks(title="halfbyte", analytics_enabled=False) as blocks, gr.Column(elem_id="app"):
        callbacks = Callbacks(site)
        widget("top", html_template="", elem_id="top")
        with gr.Tabs(elem_id="tabs", overflow_behavior="wrap"):
            for name in ("Notebook", "Chat") if site.settings.notebook_first else ("Chat", "Notebook"):
                with gr.Tab(name, id=name, elem_classes="filled"):
                    layout = (STATIC / f"{name.lower()}.html").read_text(encoding="utf-8")
                    widget(SCRIPTS[name], html_template=layout)
            for name, form in FORMS.items():
                with gr.Tab(name, id=name, elem_classes="sheet") as tab:
                    form(callbacks, tab)
    sheets = sorted(path.name for path in STATIC.glob("css/*.css"))
    return gr.mount_gradio_app(
        FastAPI(openapi_url=None),
        blocks.queue(api_open=False, default_concurrency_limit=None),
        "/",
        theme=_theme(),
        head=ICON + "".join(f'<link rel="stylesheet" href="ui/static/css/{name}">' for name in sheets),
        favicon_path=str(STATIC / "logo.svg"),
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        mcp_server=False,
    )


def _theme() -> gr.Theme:
    """Gradio's controls take the colours of static/css/base.css, which has them for light and for dark."""
    colours = {
        "body_background_fill": "--page",
        "background_fill_primary": "--page",
        "background_fill_secondary": "--soft",
        "body_text_color": "--text",
        "body_text_color_subdued": "--quiet",
        "block_title_text_color": "--text",
        "block_info_text_color": "--quiet",
        "border_color_primary": "--line",
        "input_background_fill": "--field",
        "input_background_fill_focus": "--field",
        "input_border_color": "--line",
        "input_border_color_focus": "--accent",
        "input_placeholder_color": "--quiet",
        "slider_color": "--accent",
        "button_primary_background_fill": "--accent",
        "button_primary_background_fill_hover": "--accent-hover",
        "button_primary_border_color": "--accent",
        "button_primary_text_color": "--on-accent",
        "button_primary_text_color_hover": "--on-accent",
        "button_secondary_background_fill": "--page",
        "button_secondary_background_fill_hover": "--soft",
        "button_secondary_border_color": "--line",
        "button_secondary_text_color": "--text",
    }
    values: dict[str, Any] = {
        name + mode: f"var({colour})" for name, colour in colours.items() for mode in ("", "_dark")
    }
    # These two also colour the page before any style sheet has come.
    values |= {"body_background_fill": "#ffffff", "body_background_fill_dark": "#1b1c1e"}
    fonts: dict[str, Any] = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    return gr.themes.Base(primary_hue="teal", neutral_hue="zinc", **fonts).set(
        block_background_fill="transparent",
        block_background_fill_dark="transparent",
        block_border_width="0px",
        block_padding="0px",
        block_title_text_weight="500",
        block_info_text_size="12.5px",
        input_border_width="1px",
        input_radius="8px",
        input_padding="8px 12px",
        button_border_width="1px",
        button_medium_radius="8px",
        button_medium_padding="7px 14px",
        button_medium_text_size="14px",
        button_medium_text_weight="500",
        form_gap_width="16px",
        **values,
    )
