for (const button of document.querySelectorAll(".save")) {
  button.hidden = false;
  button.onclick = () => {
    const figure = button.closest("figure");
    const heading = figure.closest("section, main").querySelector("h1, h2");
    const svg = new XMLSerializer().serializeToString(figure.querySelector("svg"));
    const link = document.createElement("a");
    link.href = "data:image/svg+xml;charset=utf-8," + encodeURIComponent(svg);
    link.download = `${heading.textContent} - ${figure.querySelector("strong").textContent}.svg`;
    link.click();
  };
}
