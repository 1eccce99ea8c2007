// Upload the files and directories that are dropped on the page or selected in a file dialog.
"use strict";

const isHidden = (name) => name.split("/").some((segment) => segment.startsWith("."));

// Return [relative path, file] pairs for a file or directory entry.
async function listFiles(entry) {
  if (entry.isFile)
    return [[entry.fullPath.slice(1), await new Promise((resolve, reject) => entry.file(resolve, reject))]];
  const [reader, namedFiles] = [entry.createReader(), []];
  for (;;) {
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) return namedFiles;
    for (const child of batch) namedFiles.push(...(await listFiles(child)));
  }
}

function acceptUploads(onProgress) {
  async function uploadFiles(candidates) {
    const files = candidates.filter(([name]) => !isHidden(name));
    const errors = [];
    for (const [index, [name, file]] of files.entries()) {
      showMessage(`Adding ${index + 1} of ${files.length}`);
      const body = new FormData();
      body.append("file", file, name);
      if (file.size > settings.maxUploadBytes)
        errors.push(`${name}: Too large: the limit is ${settings.maxUploadBytes / 1e6} MB.`);
      else
        await sendRequest("photographs", { method: "POST", body }).catch((error) =>
          errors.push(`${name}: ${error.message}`),
        );
      if (index % 20 === 19) onProgress();
    }
    showMessage([`Added ${files.length - errors.length} of ${files.length}.`, ...errors].join("\n"));
    await onProgress();
  }

  for (const input of [$("files"), $("folder")]) {
    input.onchange = () => {
      uploadFiles([...input.files].map((file) => [file.webkitRelativePath || file.name, file]));
      input.value = "";
      input.blur();
    };
  }
  document.ondragover = (event) => {
    event.preventDefault();
    document.body.classList.add("dropping");
  };
  document.ondragleave = () => document.body.classList.remove("dropping");
  document.ondrop = async (event) => {
    event.preventDefault();
    document.body.classList.remove("dropping");
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    const dropped = items.map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
    const namedFiles = await Promise.all(
      dropped.map(([entry, file]) => (entry ? listFiles(entry) : [[file.name, file]])),
    );
    await uploadFiles(namedFiles.flat());
  };
}
