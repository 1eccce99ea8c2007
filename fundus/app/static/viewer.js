// The image viewer, with zoom and a red-free filter. Coordinates are pixels of the first loaded resolution.
"use strict";

const viewer = (() => {
  const svg = $("viewer");
  const imageCache = new Map();
  const MAX_CACHED_IMAGES = 16;
  let viewBoxRect, currentId;

  function loadImage(path) {
    const imagePromise = imageCache.get(path) ?? fetchImage(path);
    imageCache.delete(path);
    imageCache.set(path, imagePromise);
    imagePromise.catch(() => imageCache.delete(path));
    if (imageCache.size > MAX_CACHED_IMAGES) {
      const [oldest, evicted] = imageCache.entries().next().value;
      imageCache.delete(oldest);
      evicted.then(
        (image) => URL.revokeObjectURL(image.src),
        () => {},
      );
    }
    return imagePromise;
  }

  async function fetchImage(path) {
    const image = new Image();
    image.src = URL.createObjectURL(await (await sendRequest(path)).blob());
    await image.decode();
    return image;
  }

  const getPicturePath = (id) => `photographs/${id}/picture`;

  function setViewBox(x, y, width, height) {
    viewBoxRect = { x, y, width, height };
    svg.setAttribute("viewBox", `${x} ${y} ${width} ${height}`);
  }

  const fitImage = () => self.size && setViewBox(0, 0, ...self.size);

  async function zoomBy(factor, center) {
    if (!self.size) return;
    const { x, y } = center ?? { x: viewBoxRect.x + viewBoxRect.width / 2, y: viewBoxRect.y + viewBoxRect.height / 2 };
    const scale = Math.max(1 / factor, self.size[0] / 16 / viewBoxRect.width);
    if (viewBoxRect.width * scale >= self.size[0]) return fitImage();
    setViewBox(
      x - (x - viewBoxRect.x) * scale,
      y - (y - viewBoxRect.y) * scale,
      viewBoxRect.width * scale,
      viewBoxRect.height * scale,
    );
    const id = currentId;
    const fullImage = await loadImage(`${getPicturePath(id)}?whole=true`);
    if (id === currentId) $("photograph").setAttribute("href", fullImage.src);
  }

  const toImagePoint = (event) =>
    new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());

  let dragState;
  svg.onpointerdown = (event) => {
    dragState = { x: event.clientX, y: event.clientY, point: toImagePoint(event), target: event.target, moved: false };
  };
  svg.onpointermove = (event) => {
    if (!dragState || !event.buttons || !self.size) return;
    dragState.moved ||= Math.hypot(event.clientX - dragState.x, event.clientY - dragState.y) > 6;
    const { x, y } = toImagePoint(event);
    if (dragState.moved)
      setViewBox(
        viewBoxRect.x + dragState.point.x - x,
        viewBoxRect.y + dragState.point.y - y,
        viewBoxRect.width,
        viewBoxRect.height,
      );
  };
  svg.onpointerup = () => {
    if (dragState && !dragState.moved && self.size) self.onclick(dragState.point, dragState.target);
    dragState = null;
  };
  svg.addEventListener("wheel", (event) => {
    event.preventDefault();
    zoomBy(Math.exp(-Math.max(-100, Math.min(100, event.deltaY)) / 400), toImagePoint(event));
  });
  bindAction("zoom-in", "+", () => zoomBy(1.5));
  keyHandlers["="] = keyHandlers["+"];
  bindAction("zoom-out", "-", () => zoomBy(1 / 1.5));
  bindAction("fit", "f", fitImage);
  bindAction("toggle-red-free", "r", () =>
    $("toggle-red-free").setAttribute("aria-pressed", svg.classList.toggle("red-free")),
  );

  const self = {
    size: null,
    ready: false, // the photograph is on the screen, or is known to be unreadable
    onclick() {},
    loadImage,
    prefetch: (id) => loadImage(getPicturePath(id)).catch(() => {}),
    clear(text = "") {
      currentId = self.size = null;
      self.ready = false;
      delete svg.dataset.id;
      for (const layer of ["photograph", "heatmap"]) $(layer).removeAttribute("href");
      $("grid").replaceChildren();
      $("empty").textContent = text;
      $("empty").hidden = !text;
    },
    async show(id) {
      self.clear();
      currentId = id;
      const image = await loadImage(getPicturePath(id)).catch((error) => error);
      if (id !== currentId) return;
      if (image instanceof Error) {
        self.clear(image.message);
        self.ready = image.status === 422;
      } else {
        self.size = [image.width, image.height];
        for (const layer of ["photograph", "heatmap"]) {
          $(layer).setAttribute("width", image.width);
          $(layer).setAttribute("height", image.height);
        }
        $("photograph").setAttribute("href", image.src);
        fitImage();
        self.ready = true;
      }
      svg.dataset.id = id;
    },
  };
  return self;
})();
