// Where a message is written. A draft outlives the page.

import type { VNode } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { chatPath, request } from "../api/http";
import type { Chat } from "../api/types";
import { below } from "../state/inbox";
import { send } from "../state/outbox";
import { useAction } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { IconButton, Problem, VERBATIM } from "../ui/components";
import { FileChip } from "./TranscriptItem";
import { shrink } from "./photo";

const MAX_TEXT = 256 * 1024;
const MAX_FILE = 25 * 1024 * 1024;
const MAX_FILES = 10;

export function Composer({ chat, onSend }: { chat: Chat; onSend: () => void }): VNode {
  const draft = `draft/${chat.id}`;
  const [text, setText] = useState(localStorage.getItem(draft) ?? "");
  const [files, setFiles] = useState<File[]>([]);
  const [box, picker, action, stopping] = [
    useRef<HTMLTextAreaElement>(null),
    useRef<HTMLInputElement>(null),
    useAction(),
    useAction(),
  ];
  const [isShell, hasKeyboard, isEmpty] = [
    chat.harness === "shell",
    matchMedia("(pointer: fine)").matches,
    !text.trim() && files.length === 0,
  ];

  useLayoutEffect(() => {
    if (text && text.length <= MAX_TEXT) localStorage.setItem(draft, text);
    else localStorage.removeItem(draft);
    if (!box.current) return;
    box.current.style.height = "0";
    box.current.style.height = `${box.current.scrollHeight}px`;
  }, [text]);
  useLayoutEffect(() => void (hasKeyboard && box.current?.focus()), []);

  const attach = (chosen: File[]): void =>
    action.run(async () => {
      if (files.length + chosen.length > MAX_FILES)
        throw new Error(`a message may have ${MAX_FILES} files`);
      const added = await Promise.all(chosen.map(shrink));
      const large = added.find(({ size }) => size > MAX_FILE);
      if (large)
        throw new Error(`the file ${large.name} is over 25 MiB; upload it under Files in the box`);
      setFiles([...files, ...added]);
    });
  const take = (event: Event, data: DataTransfer | null): void => {
    if (!data?.files.length) return;
    event.preventDefault();
    attach([...data.files]);
  };
  const submit = action.submit(async () => {
    if (isEmpty) return;
    if (new Blob([text]).size > MAX_TEXT)
      throw new Error("a message may have 256 KiB of text; attach it as a file");
    await send(chat.id, text, files).catch(() => {
      throw new Error("this device could not store the message, so it has not been sent");
    });
    // What has been typed meanwhile stays.
    setText((now) => (now.startsWith(text) ? now.slice(text.length) : now));
    setFiles([]);
    onSend();
  });
  const onKey = (event: KeyboardEvent): void => {
    if (
      event.key !== "Enter" ||
      event.isComposing ||
      !((hasKeyboard && !event.shiftKey) || event.ctrlKey || event.metaKey)
    )
      return;
    event.preventDefault();
    box.current?.form?.requestSubmit();
  };

  return (
    <form
      class="composer"
      onSubmit={submit}
      onDragOver={(event) => event.preventDefault()}
      onDrop={(event) => take(event, event.dataTransfer)}
    >
      <Problem error={action.error ?? stopping.error} />
      {files.map((file) => (
        <div class="chosen">
          <FileChip name={file.name} size={file.size} />
          <IconButton
            icon="close"
            label={`Remove ${file.name}`}
            onClick={() => setFiles(files.filter((other) => other !== file))}
          />
        </div>
      ))}
      <div class="composer-row">
        <IconButton
          icon="plus"
          label="Attach photos or files"
          onClick={() => picker.current?.click()}
        />
        <input
          ref={picker}
          type="file"
          multiple
          hidden
          onChange={({ currentTarget: input }) => {
            attach([...(input.files ?? [])]);
            input.value = "";
          }}
        />
        <textarea
          ref={box}
          rows={1}
          aria-label="Message"
          placeholder={isShell ? "A command" : `Message ${chat.agent}`}
          value={text}
          onInput={(event) => setText(event.currentTarget.value)}
          onKeyDown={onKey}
          onPaste={(event) => take(event, event.clipboardData)}
          {...(isShell && VERBATIM)}
        />
        {(chat.waiting > 0 || below(chat).some(([task]) => task.waiting > 0)) && (
          <IconButton
            icon="stop"
            label="Stop"
            onClick={() => stopping.run(() => request("POST", `${chatPath(chat.id)}/cancel`))}
          />
        )}
        {/* Keeping the focus in the box keeps a phone's keyboard up. */}
        <button
          class="round round-send"
          aria-label="Send"
          aria-disabled={isEmpty}
          onMouseDown={(event) => event.preventDefault()}
        >
          <Icon name="up" />
        </button>
      </div>
    </form>
  );
}
