// Modal dialogs. Each is open for as long as it is rendered.

import type { ComponentChildren, VNode } from "preact";
import { useEffect, useId, useRef } from "preact/hooks";
import { ErrorMessage, IconButton } from "./components";
import { useAction } from "./hooks";
import { Spinner } from "./Icon";

interface SheetProps {
  title: string;
  onClose: () => void;
  children: ComponentChildren;
}

export function Sheet({ title, onClose, children }: SheetProps): VNode {
  const dialog = useRef<HTMLDialogElement>(null);
  const titleId = useId();
  useEffect(() => dialog.current?.showModal(), []);

  const close = (): void => dialog.current?.close();
  const closeOnBackdrop = ({ target }: MouseEvent): void => {
    if (target === dialog.current) close();
  };

  return (
    <dialog
      ref={dialog}
      class="sheet"
      aria-labelledby={titleId}
      onClose={onClose}
      onClick={closeOnBackdrop}
    >
      <div class="stack">
        <div class="sheet-top">
          <h2 id={titleId}>{title}</h2>
          <IconButton icon="close" label="Close" onClick={close} />
        </div>
        {children}
      </div>
    </dialog>
  );
}

interface ConfirmProps {
  title: string;
  /** The label of the button that confirms. */
  verb: string;
  onConfirm: () => Promise<unknown>;
  /** Called when the user backs out, and also after `onConfirm` has succeeded. */
  onClose: () => void;
  children: string;
}

/** Asks before doing something destructive. */
export function Confirm({ title, verb, onConfirm, onClose, children }: ConfirmProps): VNode {
  const action = useAction();
  const confirm = (): void => action.run(() => onConfirm().then(onClose));
  return (
    <Sheet title={title} onClose={onClose}>
      <p>{children}</p>
      <ErrorMessage error={action.error} />
      <button type="button" class="button danger" onClick={confirm}>
        {action.busy && <Spinner />}
        {verb}
      </button>
    </Sheet>
  );
}
