// Hooks for loading data and running actions, which track the wait and the failure.

import { type Inputs, useEffect, useRef, useState } from "preact/hooks";
import { describeError } from "../api/http";

export interface Loaded<T> {
  value?: T;
  error?: string;
  /** Loads again. The old value stays until the new one has come. */
  reload: () => void;
}

/** Calls `load` when the component mounts, and again whenever `inputs` change. */
export function useLoad<T>(load: () => Promise<T>, inputs: Inputs): Loaded<T> {
  const [state, setState] = useState<{ value?: T; error?: string }>({});
  const [reloads, setReloads] = useState(0);

  useEffect(() => setState({}), inputs);
  useAbortableEffect(
    async (stop) => {
      try {
        const value = await load();
        if (!stop.aborted) setState({ value });
      } catch (error) {
        if (!stop.aborted) setState({ error: describeError(error) });
      }
    },
    [...inputs, reloads],
  );

  return { ...state, reload: () => setReloads((count) => count + 1) };
}

/** Runs an effect with a signal that is aborted when `inputs` change or the component unmounts. */
export function useAbortableEffect(effect: (stop: AbortSignal) => unknown, inputs: Inputs): void {
  useEffect(() => {
    const controller = new AbortController();
    effect(controller.signal);
    return () => controller.abort();
  }, inputs);
}

/** A flag that is rendered from `value`, and that long-lived callbacks read from `latest`. */
interface Flag {
  value: boolean;
  latest: { readonly current: boolean };
  set: (value: boolean) => void;
}

export function useFlag(initial: boolean): Flag {
  const [value, setValue] = useState(initial);
  const latest = useRef(initial);
  const set = (next: boolean): void => {
    latest.current = next;
    setValue(next);
  };
  return { value, latest, set };
}

/** Returns the trimmed text of a form's field. Fields that share a name give a line each. */
export type FieldReader = (name: string) => string;

/** Something that the user starts, such as saving a form. It runs once at a time. */
export interface Action {
  busy: boolean;
  error?: string;
  /** Starts `work`, unless the action is busy. */
  run: (work: () => Promise<unknown>) => void;
  /** Returns a handler for a form's `onSubmit`, which runs `work` with the form's fields. */
  submit: (
    work: (field: FieldReader, form: HTMLFormElement) => Promise<unknown>,
  ) => (event: Event) => void;
}

export function useAction(): Action {
  const [state, setState] = useState<{ busy: boolean; error?: string }>({ busy: false });

  const run: Action["run"] = (work) => {
    if (state.busy) return;
    setState({ busy: true });
    work().then(
      () => setState({ busy: false }),
      (error: unknown) => setState({ busy: false, error: describeError(error) }),
    );
  };

  const submit: Action["submit"] = (work) => (event) => {
    event.preventDefault();
    const form = event.currentTarget as HTMLFormElement;
    const data = new FormData(form);
    const field: FieldReader = (name) => data.getAll(name).join("\n").trim();
    run(() => work(field, form));
  };

  return { ...state, run, submit };
}
