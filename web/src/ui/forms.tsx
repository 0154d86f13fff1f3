// The labelled fields and the submit button that forms are made of.

import type { ComponentChildren, VNode } from "preact";
import { ErrorMessage } from "./components";
import type { Action } from "./hooks";
import { Spinner } from "./Icon";

/**
 * Attributes for names, hosts and keys, which a phone must not correct. `autoCorrect` needs its
 * capital: in lower case it is set as a property, which "off" would make true.
 */
export const NO_AUTOCORRECT = {
  autocapitalize: "off",
  autoCorrect: "off",
  autocomplete: "off",
  spellcheck: false,
} as const;

interface FieldProps {
  label: string;
  hint?: string;
  children: ComponentChildren;
}

export function Field({ label, hint, children }: FieldProps): VNode {
  return (
    <label class="field">
      <span>{label}</span>
      {children}
      {hint && <small>{hint}</small>}
    </label>
  );
}

/** A form's submit button, with the error of its last submission above it. */
export function Submit({ action, children }: { action: Action; children: string }): VNode {
  return (
    <>
      <ErrorMessage error={action.error} />
      <button class="button primary" aria-disabled={action.busy}>
        {action.busy && <Spinner />}
        {children}
      </button>
    </>
  );
}

/** Returns the files that were chosen, and clears the input so that they can be chosen again. */
export function takeChosenFiles(input: HTMLInputElement): File[] {
  const files = [...(input.files ?? [])];
  input.value = "";
  return files;
}

/** An `onMouseDown` handler that leaves the focus where it is, so a phone's keyboard stays up. */
export function keepFocus(event: Event): void {
  event.preventDefault();
}
