// The 20 sectors around the fovea, scaled by its distance from the disc and mirrored by eye.
"use strict";

const isRightEye = ({ disc, fovea }) => disc[0] > fovea[0];

function drawGrid(answer, sign) {
  $("grid").replaceChildren();
  if (!viewer.size) return;
  const points = [answer.disc, answer.fovea]
    .filter(Boolean)
    .map((point) => point.map((fraction, axis) => fraction * viewer.size[axis]));
  const [disc, fovea] = points;
  if (fovea) {
    const pixelsPerMm = Math.hypot(disc[0] - fovea[0], disc[1] - fovea[1]) / settings.discToFovea;
    const isRight = isRightEye(answer);
    const toCartesian = (radius, degrees) => {
      const angle = (degrees * Math.PI) / 180;
      return [fovea[0] + (isRight ? radius : -radius) * Math.sin(angle), fovea[1] - radius * Math.cos(angle)];
    };
    settings.sectors.forEach(({ name, radii, angles: [from, to] }, index) => {
      const [inner, outer] = radii.map((radius) => radius * pixelsPerMm);
      const formatArc = (radius, sweep, end) => `A ${radius} ${radius} 0 0 ${+sweep} ${toCartesian(radius, end)}`;
      const d = `M ${toCartesian(outer, from)} ${formatArc(outer, isRight, to)} L ${toCartesian(inner, to)} ${formatArc(inner, !isRight, from)} Z`;
      const signs = answer.marks[index + 1] ?? [];
      const className = signs.includes(sign) ? "marked with-sign" : signs.length ? "marked" : "";
      $("grid").append(
        createElement("path", { d, class: className, "data-sector": index + 1 }, createElement("title", {}, name)),
      );
    });
  }
  $("grid").append(...points.map(([cx, cy]) => createElement("circle", { cx, cy, r: viewer.size[0] / 250 })));
}

function formatMarks(marks) {
  const sectorsBySign = new Map();
  for (const [sector, signs] of Object.entries(marks)) {
    for (const sign of signs)
      sectorsBySign.set(sign, [...(sectorsBySign.get(sign) ?? []), settings.sectors[sector - 1].name]);
  }
  return [...sectorsBySign].map(([sign, names]) => `${sign}: ${names.join(", ")}`);
}
