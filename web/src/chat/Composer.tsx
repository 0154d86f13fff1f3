// The form in which a message is written. Its text is saved as a draft, which outlives the page.

import type { VNode } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { chatPath, request } from "../api/http";
import type { Chat } from "../api/types";
import { tasksOf } from "../state/inbox";
import { queueMessage } from "../state/outbox";
import { ErrorMessage, IconButton } from "../ui/components";
import { keepFocus, NO_AUTOCORRECT, takeChosenFiles } from "../ui/forms";
import { useAction } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { shrinkPhoto } from "./photo";
import { FileChip } from "./TranscriptItem";

const MAX_TEXT_BYTES = 256 * 1024;
const MAX_FILE_BYTES = 25 * 1024 * 1024;
const MAX_FILES = 10;

function hasKeyboard(): boolean {
  return matchMedia("(pointer: fine)").matches;
}

/** Ctrl+Enter and Cmd+Enter always send. Enter alone sends, except on a phone's keyboard. */
function isSendKey(event: KeyboardEvent): boolean {
  if (event.key !== "Enter" || event.isComposing) return false;
  if (event.ctrlKey || event.metaKey) return true;
  return hasKeyboard() && !event.shiftKey;
}

function saveDraft(key: string, text: string): void {
  if (text && text.length <= MAX_TEXT_BYTES) localStorage.setItem(key, text);
  else localStorage.removeItem(key);
}

function fitHeightToText(textarea: HTMLTextAreaElement): void {
  // The scroll height is never less than the height, so that is reset first.
  textarea.style.height = "0";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

/** Returns the attachments with `chosen` added and photos shrunk. Throws past a limit. */
async function withAttachments(attached: File[], chosen: File[]): Promise<File[]> {
  if (attached.length + chosen.length > MAX_FILES) {
    throw new Error(`a message may have ${MAX_FILES} files`);
  }
  const added = await Promise.all(chosen.map(shrinkPhoto));
  const tooLarge = added.find(({ size }) => size > MAX_FILE_BYTES);
  if (tooLarge) {
    throw new Error(`the file ${tooLarge.name} is over 25 MiB; upload it under Files in the box`);
  }
  return [...attached, ...added];
}

function ChosenFile({ file, onRemove }: { file: File; onRemove: () => void }): VNode {
  return (
    <div class="chosen">
      <FileChip name={file.name} size={file.size} />
      <IconButton icon="close" label={`Remove ${file.name}`} onClick={onRemove} />
    </div>
  );
}

export function Composer({ chat, onSend }: { chat: Chat; onSend: () => void }): VNode {
  const draftKey = `draft/${chat.id}`;
  const [text, setText] = useState(localStorage.getItem(draftKey) ?? "");
  const [files, setFiles] = useState<File[]>([]);
  const textarea = useRef<HTMLTextAreaElement>(null);
  const filePicker = useRef<HTMLInputElement>(null);
  const action = useAction();
  const stopAction = useAction();

  const isShell = chat.harness === "shell";
  const isEmpty = !text.trim() && files.length === 0;
  const canStop = chat.waiting > 0 || tasksOf(chat).some((task) => task.waiting > 0);

  useLayoutEffect(() => {
    saveDraft(draftKey, text);
    if (textarea.current) fitHeightToText(textarea.current);
  }, [text]);
  useLayoutEffect(() => {
    if (hasKeyboard()) textarea.current?.focus();
  }, []);

  const attach = (chosen: File[]): void =>
    action.run(() => withAttachments(files, chosen).then(setFiles));
  const detach = (file: File): void => setFiles(files.filter((other) => other !== file));
  const attachTransferred = (event: Event, transfer: DataTransfer | null): void => {
    if (!transfer?.files.length) return;
    event.preventDefault();
    attach([...transfer.files]);
  };

  const send = action.submit(async () => {
    if (isEmpty) return;
    if (new Blob([text]).size > MAX_TEXT_BYTES) {
      throw new Error("a message may have 256 KiB of text; attach it as a file");
    }
    await queueMessage(chat.id, text, files).catch(() => {
      throw new Error("this device could not store the message, so it has not been sent");
    });
    // What has been typed meanwhile stays.
    setText((current) => (current.startsWith(text) ? current.slice(text.length) : current));
    setFiles([]);
    onSend();
  });
  const sendOnEnter = (event: KeyboardEvent): void => {
    if (!isSendKey(event)) return;
    event.preventDefault();
    textarea.current?.form?.requestSubmit();
  };
  const stop = (): void => stopAction.run(() => request("POST", `${chatPath(chat.id)}/cancel`));

  return (
    <form
      class="composer"
      onSubmit={send}
      onDragOver={(event) => event.preventDefault()}
      onDrop={(event) => attachTransferred(event, event.dataTransfer)}
    >
      <ErrorMessage error={action.error ?? stopAction.error} />
      {files.map((file) => (
        <ChosenFile file={file} onRemove={() => detach(file)} />
      ))}
      <div class="composer-row">
        <IconButton
          icon="plus"
          label="Attach photos or files"
          onClick={() => filePicker.current?.click()}
        />
        <input
          ref={filePicker}
          type="file"
          multiple
          hidden
          onChange={(event) => attach(takeChosenFiles(event.currentTarget))}
        />
        <textarea
          ref={textarea}
          rows={1}
          aria-label="Message"
          placeholder={isShell ? "A command" : `Message ${chat.agent}`}
          value={text}
          onInput={(event) => setText(event.currentTarget.value)}
          onKeyDown={sendOnEnter}
          onPaste={(event) => attachTransferred(event, event.clipboardData)}
          {...(isShell && NO_AUTOCORRECT)}
        />
        {canStop && <IconButton icon="stop" label="Stop" onClick={stop} />}
        <button
          class="round round-send"
          aria-label="Send"
          aria-disabled={isEmpty}
          onMouseDown={keepFocus}
        >
          <Icon name="up" />
        </button>
      </div>
    </form>
  );
}
