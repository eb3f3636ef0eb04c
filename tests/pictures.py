"""Generated pictures."""

import base64
import io

from PIL import Image, ImageDraw


def shape(kind="circle", colour="red", size=(320, 256)):
    picture = Image.new("RGB", size, "white")
    x, y, r = size[0] // 2, size[1] // 2, min(size) // 3
    draw = ImageDraw.Draw(picture)
    if kind == "triangle":
        draw.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], colour)
    else:
        (draw.ellipse if kind == "circle" else draw.rectangle)((x - r, y - r, x + r, y + r), colour)
    return picture


def file(picture, format_="PNG", **options):
    picture.save(buffer := io.BytesIO(), format_, **options)
    return buffer.getvalue()


def encoded(picture):
    return base64.b64encode(picture if isinstance(picture, bytes) else file(picture)).decode()


def data_url(picture):
    return f"data:image/png;base64,{encoded(picture)}"
