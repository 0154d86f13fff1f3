//! Lists handlers in a router in a way that is quick to compile.
//!
//! axum wraps each handler in a dozen generic types, and for each of them the compiler proves anew
//! that the handler's whole future is `Send`. With one type for all handlers, it does so once.

use axum::extract::Request;
use axum::handler::Handler;
use axum::response::Response;
use futures_util::future::BoxFuture;

/// Any handler for the state `S`, with its arguments and its future hidden from the type.
pub struct ErasedHandler<S>(pub fn(Request, S) -> BoxFuture<'static, Response>);

impl<S> Clone for ErasedHandler<S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S> Copy for ErasedHandler<S> {}

impl<S: 'static> Handler<(), S> for ErasedHandler<S> {
    type Future = BoxFuture<'static, Response>;

    fn call(self, request: Request, state: S) -> Self::Future {
        (self.0)(request, state)
    }
}

/// Lists the handlers of one path, as `utoipa_axum::routes!` does, but as [`ErasedHandler`]s.
#[macro_export]
macro_rules! routes {
    ($($handler:ident),+ $(,)?) => {{
        // utoipa finds a handler's documentation by its name, so the variable takes that name.
        $(let $handler = $crate::handler::ErasedHandler(|request, state| {
            ::axum::handler::Handler::call($handler, request, state)
        });)+
        ::utoipa_axum::routes!($($handler),+)
    }};
}
