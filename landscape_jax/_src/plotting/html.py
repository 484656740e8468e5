"""A self-contained page with a rotatable surface."""

import html
from typing import Any

import numpy as np

from _lossax.checks import import_extra
from landscape_jax._src.plotting.scene import Scene

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ margin: 0; font-family: system-ui, sans-serif; }}
h1 {{ height: 8vh; margin: 0; font-size: 1.3rem; line-height: 8vh; text-align: center; }}
</style>
</head>
<body>
<h1>{title}</h1>
{figure}
</body>
</html>
"""


def page(scene: Scene) -> str:
    """Returns the page, with plotly's script inside it."""
    go = import_extra("plotly.graph_objects", "html")
    figure = _curve(go, scene) if len(scene.mesh) == 1 else _relief(go, scene)
    figure.update_layout(
        template="plotly_white", font_size=14, showlegend=False, margin={"t": 40, "b": 0}
    )
    body = figure.to_html(full_html=False, default_height="90vh", config={"displaylogo": False})
    return _PAGE.format(title=html.escape(scene.title or scene.metric), figure=body)


def _curve(go: Any, scene: Scene) -> Any:
    figure = go.Figure(go.Scatter(x=scene.mesh[0], y=scene.values))
    if (path := scene.trajectory) is not None:
        figure.add_scatter(x=path.coordinates[:, 0], y=path.values, name="trajectory")
    figure.update_xaxes(title_text=_text(scene.labels[0] if scene.labels else ""))
    return figure.update_yaxes(title_text=_text(scene.metric), type="log" if scene.log else None)


def _relief(go: Any, scene: Scene) -> Any:
    (x, y), z, label = scene.mesh, scene.height(scene.values), _text(scene.height_label)
    figure = go.Figure(
        go.Surface(x=x, y=y, z=z, name="", colorscale="Viridis", colorbar_title_text=label)
    )
    nearest = [np.argmin((x - a) ** 2 + (y - b) ** 2) for a, b in scene.anchors]
    figure.add_scatter3d(
        x=scene.anchors[:, 0],
        y=scene.anchors[:, 1],
        z=z.ravel()[nearest],
        text=[_text(name) for name in scene.names],
        name="anchors",
        mode="markers+text",
        marker={"size": 4, "color": "black"},
    )
    if (path := scene.trajectory) is not None:
        figure.add_scatter3d(
            x=path.coordinates[:, 0],
            y=path.coordinates[:, 1],
            z=scene.height(path.values),
            hovertext=[f"checkpoint {t}, residual {r:.3g}" for t, r in enumerate(path.residuals)],
            name="trajectory",
            marker={"size": 3, "color": "#d62728"},
        )
    first, second = map(_text, scene.labels or ("", ""))
    return figure.update_scenes(
        xaxis_title_text=first,
        yaxis_title_text=second,
        zaxis_title_text=label,
        aspectratio={"x": 1, "y": 1, "z": 0.7},
        camera_eye={"x": -1.2, "y": -1.5, "z": 1.0},
    )


def _text(label: str) -> str:
    """Plotly reads tags and entities in its labels, so escape them."""
    return html.escape(label, quote=False)
