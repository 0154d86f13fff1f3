// Loading and acting, with their waits and failures.

import { type Inputs, useEffect, useState } from "preact/hooks";
import { explain } from "../api/http";

export interface Loaded<T> {
  value?: T;
  error?: string;
  reload: () => void;
}

/** A reload shows the old value until the new one has come. */
export function useLoad<T>(load: () => Promise<T>, inputs: Inputs): Loaded<T> {
  const [state, setState] = useState<{ value?: T; error?: string }>({});
  const [round, setRound] = useState(0);
  useEffect(() => setState({}), inputs);
  useUntilGone(
    (gone) =>
      load().then(
        (value) => gone.aborted || setState({ value }),
        (error: unknown) => gone.aborted || setState({ error: explain(error) }),
      ),
    [...inputs, round],
  );
  return { ...state, reload: () => setRound((last) => last + 1) };
}

export function useUntilGone(start: (gone: AbortSignal) => unknown, inputs: Inputs): void {
  useEffect(() => {
    const gone = new AbortController();
    start(gone.signal);
    return () => gone.abort();
  }, inputs);
}

export interface Action {
  busy: boolean;
  error?: string;
  run: (work: () => Promise<unknown>) => void;
  /** For a form's `onSubmit`. `work` can ask for the text of any of its fields. */
  submit: (
    work: (field: (name: string) => string, form: HTMLFormElement) => Promise<unknown>,
  ) => (event: Event) => void;
}

export function useAction(): Action {
  const [state, setState] = useState<{ busy: boolean; error?: string }>({ busy: false });
  const run: Action["run"] = (work) => {
    if (state.busy) return;
    setState({ busy: true });
    work().then(
      () => setState({ busy: false }),
      (error: unknown) => setState({ busy: false, error: explain(error) }),
    );
  };
  const submit: Action["submit"] = (work) => (event) => {
    event.preventDefault();
    const form = event.currentTarget as HTMLFormElement;
    const fields = new FormData(form);
    run(() => work((name) => fields.getAll(name).join("\n").trim(), form));
  };
  return { ...state, run, submit };
}
