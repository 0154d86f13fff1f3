// The pieces that every screen is made of.

import type { ComponentChildren, VNode } from "preact";
import { useEffect, useId, useRef } from "preact/hooks";
import { explain } from "../api/http";
import { online } from "../state/inbox";
import { session } from "../state/session";
import { type Action, type Loaded, useAction } from "./hooks";
import { Icon, type IconName, Spinner } from "./Icon";

interface BarProps {
  title: string;
  back?: string;
  below?: ComponentChildren;
  children?: ComponentChildren;
}

/** A screen's top. Its heading takes the focus, so that a screen reader says where the user has arrived. */
export function Bar({ title, back, below, children }: BarProps): VNode {
  const heading = useRef<HTMLHeadingElement>(null);
  useEffect(() => {
    if (back && document.activeElement?.tagName !== "TEXTAREA") heading.current?.focus();
  }, []);
  return (
    <>
      <header class="bar">
        {back && <IconLink icon="back" label="Back" href={back} />}
        <div class="bar-text">
          <h1 ref={heading} tabIndex={-1}>
            {title}
          </h1>
          {below}
        </div>
        {children}
      </header>
      <div role="status" class="offline">
        {!online.value && <p>Offline. Messages are sent when the server is back.</p>}
      </div>
    </>
  );
}

export function IconLink({
  icon,
  label,
  href,
}: {
  icon: IconName;
  label: string;
  href: string;
}): VNode {
  return (
    <a class={`round round-${icon}`} href={href} aria-label={label} title={label}>
      <Icon name={icon} />
    </a>
  );
}

export function IconButton({
  icon,
  label,
  onClick,
}: {
  icon: IconName;
  label: string;
  onClick: () => void;
}): VNode {
  return (
    <button
      type="button"
      class={`round round-${icon}`}
      aria-label={label}
      title={label}
      onClick={onClick}
    >
      <Icon name={icon} />
    </button>
  );
}

export function Problem({ error }: { error?: string }): VNode | null {
  return error ? (
    <p class="problem" role="alert">
      <Icon name="alert" />
      <span>{error.split("`").map((part, index) => (index % 2 ? <code>{part}</code> : part))}</span>
    </p>
  ) : null;
}

export function CertificateProblem(): VNode {
  const problem = session.value?.certificate_problem;
  return <Problem error={problem ? explain(new Error(problem)) : undefined} />;
}

export function Empty({
  icon,
  title,
  children,
}: {
  icon?: IconName;
  title: string;
  children?: ComponentChildren;
}): VNode {
  return (
    <div class="empty">
      {icon ? <Icon name={icon} /> : <img class="logo" src="/icon.svg" alt="" />}
      <h2>{title}</h2>
      {children}
    </div>
  );
}

export function Waiting({ children = "Loading…" }: { children?: string }): VNode {
  return (
    <p class="waiting" role="status">
      <Spinner />
      {children}
    </p>
  );
}

export function Await<T>({
  on,
  children,
}: {
  on: Loaded<T>;
  children: (value: T) => ComponentChildren;
}): VNode {
  if (on.value !== undefined) return <>{children(on.value)}</>;
  if (!on.error) return <Waiting />;
  return (
    <div class="stack">
      <Problem error={on.error} />
      <button type="button" class="button" onClick={on.reload}>
        Try again
      </button>
    </div>
  );
}

export function Field({
  label,
  hint,
  children,
}: {
  label: string;
  hint?: string;
  children: ComponentChildren;
}): VNode {
  return (
    <label class="field">
      <span>{label}</span>
      {children}
      {hint && <small>{hint}</small>}
    </label>
  );
}

/** For names, hosts and keys, which a phone must not correct. In lower case, `autocorrect` would be set to true. */
export const VERBATIM = {
  autocapitalize: "off",
  autoCorrect: "off",
  autocomplete: "off",
  spellcheck: false,
} as const;

export function Submit({ action, children }: { action: Action; children: string }): VNode {
  return (
    <>
      <Problem error={action.error} />
      <button class="button primary" aria-disabled={action.busy}>
        {action.busy && <Spinner />}
        {children}
      </button>
    </>
  );
}

export function Sheet({
  title,
  onClose,
  children,
}: {
  title: string;
  onClose: () => void;
  children: ComponentChildren;
}): VNode {
  const [dialog, id] = [useRef<HTMLDialogElement>(null), useId()];
  useEffect(() => dialog.current?.showModal(), []);
  const close = (): void => dialog.current?.close();
  return (
    <dialog
      ref={dialog}
      class="sheet"
      aria-labelledby={id}
      onClose={onClose}
      onClick={({ target }) => target === dialog.current && close()}
    >
      <div class="stack">
        <div class="sheet-top">
          <h2 id={id}>{title}</h2>
          <IconButton icon="close" label="Close" onClick={close} />
        </div>
        {children}
      </div>
    </dialog>
  );
}

interface ConfirmProps {
  title: string;
  verb: string;
  work: () => Promise<unknown>;
  onClose: () => void;
  children: string;
}

export function Confirm({ title, verb, work, onClose, children }: ConfirmProps): VNode {
  const action = useAction();
  return (
    <Sheet title={title} onClose={onClose}>
      <p>{children}</p>
      <Problem error={action.error} />
      <button
        type="button"
        class="button danger"
        onClick={() => action.run(() => work().then(onClose))}
      >
        {action.busy && <Spinner />}
        {verb}
      </button>
    </Sheet>
  );
}
