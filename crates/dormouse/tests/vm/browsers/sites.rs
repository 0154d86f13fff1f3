//! The sites that the browser visits: the pages in `fixtures/sites`, and a shop with one account.
//!
//! Every host serves the same routes.

use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Redirect, Response};

use crate::support::origin::{Origin, ReceivedRequest};
use crate::support::sdk::in_repository;

pub const HOSTS: [&str; 5] = [
    "shop.test",
    "pay.test",
    "other.test",
    "shop.test.evil.test",
    "id.test",
];
/// The password of the shop's account, `ada@mail.test`.
pub const PASSWORD: &str = "Tr0ub4dor-horse";
/// The code that the shop asks for after the password.
pub const CODE: &str = "902114";
/// The value of the shop's session cookie.
pub const COOKIE: &str = "a1f09c7e55d24b3c";
pub const RECEIPT: &str = "Order 1042: one teapot, 12.50\n";

/// Starts the sites. The shop calls `mail_code` when it has been given the right password.
pub fn start_sites(mail_code: impl Fn() + Send + Sync + 'static) -> Origin {
    Origin::start(move |request| respond(request, &mail_code))
}

fn respond(request: &ReceivedRequest, mail_code: impl Fn()) -> Response {
    let body = request.body.as_str();
    let is_logged_in = request.headers.contains(&format!("session={COOKIE}"));
    match request.path.as_str() {
        "/login" if body == format!("email=ada%40mail.test&password={PASSWORD}") => {
            mail_code();
            Redirect::to("/code").into_response()
        }
        "/code" if body == format!("otp={CODE}") => {
            let cookie = format!("session={COOKIE}; HttpOnly; Secure");
            ([("set-cookie", cookie)], Redirect::to("/account")).into_response()
        }
        "/account" | "/receipt" if !is_logged_in => Redirect::to("/login").into_response(),
        "/receipt" => download("attachment; filename=\"../receipt.txt\"", RECEIPT),
        "/large" => download("attachment", vec![0u8; 26 << 20]),
        "/statement" => download("attachment", "Balance"),
        "/away" => Redirect::to("https://other.test/second").into_response(),
        "/export" => Redirect::to("https://pay.test/statement").into_response(),
        "/captcha" => ([("set-cookie", "visited=yes")], page("/captcha")).into_response(),
        "/seen" if body.starts_with("answer") => {
            Html("Thank you for a sleepy m&uuml;s").into_response()
        }
        "/seen" => Html("Thank you").into_response(),
        path => page(path),
    }
}

fn download(disposition: &'static str, content: impl IntoResponse) -> Response {
    ([("content-disposition", disposition)], content).into_response()
}

fn page(path: &str) -> Response {
    let file = in_repository(&format!(
        "crates/dormouse/tests/vm/fixtures/sites{path}.html"
    ));
    let Ok(html) = std::fs::read_to_string(file) else {
        return (StatusCode::NOT_FOUND, Html("No such page")).into_response();
    };
    Html(format!("<!doctype html>{}", html.replace("COOKIE", COOKIE))).into_response()
}

/// The body of each request that has had one, as `HOST/PATH BODY`.
pub fn posted(sites: &Origin) -> Vec<String> {
    let mut posted = Vec::new();
    for ReceivedRequest {
        path,
        headers,
        body,
    } in sites.requests()
    {
        let host = headers.lines().find_map(|line| line.strip_prefix("host: "));
        if let Some(host) = host
            && !body.is_empty()
        {
            posted.push(format!("{host}{path} {body}"));
        }
    }
    posted
}

/// How often a path has been requested, on any host.
pub fn requests_for(sites: &Origin, path: &str) -> usize {
    let requests = sites.requests();
    requests
        .iter()
        .filter(|request| request.path == path)
        .count()
}
