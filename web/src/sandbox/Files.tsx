// A sandbox's files. Paths stay percent-encoded, since they need not be UTF-8.

import type { VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import { UNHURRIED, boxPath, call, request } from "../api/http";
import type { Chat } from "../api/types";
import { Code } from "../ui/Code";
import { bytes, decoded, revealed, when } from "../ui/format";
import { useAction, useLoad } from "../ui/hooks";
import { Icon, Spinner } from "../ui/Icon";
import { Await, Confirm, Empty, Problem, Sheet } from "../ui/components";

interface Entry {
  name: string;
  folder: boolean;
  size: number;
  modified: number;
}

interface Folder {
  path: string;
  entries: Entry[];
  more: boolean;
}

const SLASH = "%2F";
const MAX_SHOWN = 200_000;

/** As text, if it is that. A guest may lie about a size, so no more than the limit is read. */
async function textOf(url: string): Promise<string | null> {
  const [reader, pieces]: [ReadableStreamDefaultReader<Uint8Array> | undefined, BlobPart[]] = [
    (await request("GET", url)).body?.getReader(),
    [],
  ];
  for (let [size, read] = [0, await reader?.read()]; read?.value; read = await reader?.read()) {
    if ((size += read.value.length) > MAX_SHOWN) return reader?.cancel().then(() => null) ?? null;
    pieces.push(read.value as BlobPart);
  }
  const text = await new Blob(pieces).text();
  return text.includes("\0") ? null : text;
}

function Viewer({
  url,
  entry,
  onClose,
}: {
  url: string;
  entry: Entry;
  onClose: () => void;
}): VNode {
  const name = revealed(decoded(entry.name));
  const isImage = /\.(png|jpe?g|gif|webp)$/i.test(name);
  const text = useLoad(async () => (isImage || entry.size > MAX_SHOWN ? null : textOf(url)), [url]);
  return (
    <Sheet title={name} onClose={onClose}>
      {isImage && <img class="picture" src={url} alt={name} />}
      <Await on={text}>
        {(shown) => shown && <Code text={shown} language={/\.(\w+)$/.exec(name)?.[1]} />}
      </Await>
      <a class="button primary" href={url} download={name}>
        Download ({bytes(entry.size)})
      </a>
    </Sheet>
  );
}

export function Files({ chat: { sandbox } }: { chat: Chat }): VNode {
  const [[path, setPath], [shown, show], [clashing, setClashing]] = [
    useState("."),
    useState<Entry>(),
    useState<File[]>(),
  ];
  const [picker, action] = [useRef<HTMLInputElement>(null), useAction()];
  const folder = useLoad(
    () => call<Folder>("GET", `${boxPath(sandbox)}/folder?path=${path}`, undefined, UNHURRIED),
    [path],
  );
  const parts = (folder.value?.path ?? path).split(SLASH).filter((part) => part && part !== ".");
  const pathOf = (names: string[]): string => SLASH + names.join(SLASH);
  const urlOf = (name: string): string =>
    `${boxPath(sandbox)}/file?path=${pathOf([...parts, name])}`;

  const upload = async (files: File[]): Promise<void> => {
    for (const file of files)
      await request("PUT", urlOf(encodeURIComponent(file.name)), file, UNHURRIED);
    folder.reload();
  };
  const choose = ({ currentTarget: input }: { currentTarget: HTMLInputElement }): void => {
    const files = [...(input.files ?? [])];
    input.value = "";
    if (files.some((file) => folder.value?.entries.some(({ name }) => decoded(name) === file.name)))
      setClashing(files);
    else action.run(() => upload(files));
  };
  const row = (entry: Entry): VNode => (
    <li>
      <button
        type="button"
        class="line"
        onClick={() => (entry.folder ? setPath(pathOf([...parts, entry.name])) : show(entry))}
      >
        <Icon name={entry.folder ? "folder" : "file"} />
        <span class="clip">{revealed(decoded(entry.name))}</span>
        <small>{entry.folder ? when(entry.modified * 1000) : bytes(entry.size)}</small>
      </button>
    </li>
  );
  return (
    <>
      <div class="spread">
        <nav class="crumbs" aria-label="Folders">
          {["/", ...parts].map((part, depth) => (
            <button type="button" onClick={() => setPath(pathOf(parts.slice(0, depth)))}>
              {decoded(part)}
            </button>
          ))}
        </nav>
        <button
          type="button"
          class="button small"
          disabled={!folder.value || action.busy}
          onClick={() => picker.current?.click()}
        >
          {action.busy && <Spinner />}Upload
        </button>
        <input ref={picker} type="file" multiple hidden onChange={choose} />
      </div>
      <Problem error={action.error} />
      <Await on={folder}>
        {({ entries, more }) => (
          <>
            {entries.length > 0 ? (
              <ul class="group">{entries.map(row)}</ul>
            ) : (
              <Empty icon="folder" title="This folder is empty" />
            )}
            {more && (
              <p class="note">
                Only {entries.length} of its entries are shown. The terminal can list the rest.
              </p>
            )}
          </>
        )}
      </Await>
      {shown && <Viewer url={urlOf(shown.name)} entry={shown} onClose={() => show(undefined)} />}
      {clashing && (
        <Confirm
          title="Replace?"
          verb="Replace"
          work={() => upload(clashing)}
          onClose={() => setClashing(undefined)}
        >
          This folder already has a file of that name.
        </Confirm>
      )}
    </>
  );
}
