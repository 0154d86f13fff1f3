// Browses a sandbox's files. Paths stay percent-encoded, since they need not be UTF-8.

import type { VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import { getJson, NO_TIMEOUT, request, sandboxPath } from "../api/http";
import type { Chat, Folder, FolderEntry } from "../api/types";
import { Code } from "../ui/Code";
import { Await, EmptyState, ErrorMessage } from "../ui/components";
import { Confirm, Sheet } from "../ui/dialogs";
import { escapeInvisible, formatBytes, formatTime, percentDecode } from "../ui/format";
import { takeChosenFiles } from "../ui/forms";
import { useAction, useLoad } from "../ui/hooks";
import { Icon, Spinner } from "../ui/Icon";

const ENCODED_SLASH = "%2F";
const MAX_PREVIEW_BYTES = 200_000;

function joinPath(segments: string[]): string {
  return ENCODED_SLASH + segments.join(ENCODED_SLASH);
}

function splitPath(path: string): string[] {
  return path.split(ENCODED_SLASH).filter((segment) => segment && segment !== ".");
}

function displayName(entry: FolderEntry): string {
  return escapeInvisible(percentDecode(entry.name));
}

/** Returns a file's text, or null if the file is binary or too large. */
async function fetchPreview(url: string): Promise<string | null> {
  const response = await request("GET", url);
  if (!response.body) return "";

  // A guest may lie about a file's size, so the limit is checked while reading.
  const reader = response.body.getReader();
  const chunks: BlobPart[] = [];
  let size = 0;
  while (true) {
    const { done, value } = await reader.read();
    if (done) break;
    size += value.length;
    if (size > MAX_PREVIEW_BYTES) {
      await reader.cancel();
      return null;
    }
    chunks.push(value);
  }

  const text = await new Blob(chunks).text();
  return text.includes("\0") ? null : text;
}

interface FileViewerProps {
  url: string;
  entry: FolderEntry;
  onClose: () => void;
}

function FileViewer({ url, entry, onClose }: FileViewerProps): VNode {
  const name = displayName(entry);
  const extension = /\.(\w+)$/.exec(name)?.[1];
  const isImage = /\.(png|jpe?g|gif|webp)$/i.test(name);
  const mayBeText = !isImage && entry.size <= MAX_PREVIEW_BYTES;
  const preview = useLoad(async () => (mayBeText ? fetchPreview(url) : null), [url]);
  return (
    <Sheet title={name} onClose={onClose}>
      {isImage && <img class="picture" src={url} alt={name} />}
      <Await on={preview}>{(text) => text && <Code text={text} language={extension} />}</Await>
      <a class="button primary" href={url} download={name}>
        Download ({formatBytes(entry.size)})
      </a>
    </Sheet>
  );
}

interface BreadcrumbsProps {
  segments: string[];
  onOpen: (path: string) => void;
}

function Breadcrumbs({ segments, onOpen }: BreadcrumbsProps): VNode {
  return (
    <nav class="crumbs" aria-label="Folders">
      {["/", ...segments].map((segment, depth) => (
        <button type="button" onClick={() => onOpen(joinPath(segments.slice(0, depth)))}>
          {percentDecode(segment)}
        </button>
      ))}
    </nav>
  );
}

function EntryRow({ entry, onOpen }: { entry: FolderEntry; onOpen: () => void }): VNode {
  const detail = entry.folder ? formatTime(entry.modified * 1000) : formatBytes(entry.size);
  return (
    <li>
      <button type="button" class="line" onClick={onOpen}>
        <Icon name={entry.folder ? "folder" : "file"} />
        <span class="clip">{displayName(entry)}</span>
        <small>{detail}</small>
      </button>
    </li>
  );
}

interface ListingProps {
  folder: Folder;
  onOpen: (entry: FolderEntry) => void;
}

function Listing({ folder: { entries, more }, onOpen }: ListingProps): VNode {
  const rows = entries.map((entry) => <EntryRow entry={entry} onOpen={() => onOpen(entry)} />);
  return (
    <>
      {rows.length > 0 ? (
        <ul class="group">{rows}</ul>
      ) : (
        <EmptyState icon="folder" title="This folder is empty" />
      )}
      {more && (
        <p class="note">
          Only {entries.length} of its entries are shown. The terminal can list the rest.
        </p>
      )}
    </>
  );
}

export function Files({ chat: { sandbox } }: { chat: Chat }): VNode {
  const [path, setPath] = useState(".");
  const [viewed, setViewed] = useState<FolderEntry>();
  // An upload that would replace a file waits here for the user to confirm it.
  const [unconfirmed, setUnconfirmed] = useState<File[]>();
  const filePicker = useRef<HTMLInputElement>(null);
  const action = useAction();
  const folder = useLoad(
    () => getJson<Folder>(`${sandboxPath(sandbox)}/folder?path=${path}`, NO_TIMEOUT),
    [path],
  );

  const segments = splitPath(folder.value?.path ?? path);
  const pathOf = (name: string): string => joinPath([...segments, name]);
  const urlOf = (name: string): string => `${sandboxPath(sandbox)}/file?path=${pathOf(name)}`;

  const open = (entry: FolderEntry): void => {
    if (entry.folder) setPath(pathOf(entry.name));
    else setViewed(entry);
  };
  const upload = async (files: File[]): Promise<void> => {
    for (const file of files) {
      await request("PUT", urlOf(encodeURIComponent(file.name)), file, NO_TIMEOUT);
    }
    folder.reload();
  };
  const uploadOrConfirm = (files: File[]): void => {
    const existingNames = folder.value?.entries.map(({ name }) => percentDecode(name)) ?? [];
    if (files.some(({ name }) => existingNames.includes(name))) setUnconfirmed(files);
    else action.run(() => upload(files));
  };

  return (
    <>
      <div class="spread">
        <Breadcrumbs segments={segments} onOpen={setPath} />
        <button
          type="button"
          class="button small"
          disabled={!folder.value || action.busy}
          onClick={() => filePicker.current?.click()}
        >
          {action.busy && <Spinner />}Upload
        </button>
        <input
          ref={filePicker}
          type="file"
          multiple
          hidden
          onChange={(event) => uploadOrConfirm(takeChosenFiles(event.currentTarget))}
        />
      </div>
      <ErrorMessage error={action.error} />
      <Await on={folder}>{(loaded) => <Listing folder={loaded} onOpen={open} />}</Await>
      {viewed && (
        <FileViewer url={urlOf(viewed.name)} entry={viewed} onClose={() => setViewed(undefined)} />
      )}
      {unconfirmed && (
        <Confirm
          title="Replace?"
          verb="Replace"
          onConfirm={() => upload(unconfirmed)}
          onClose={() => setUnconfirmed(undefined)}
        >
          This folder already has a file of that name.
        </Confirm>
      )}
    </>
  );
}
