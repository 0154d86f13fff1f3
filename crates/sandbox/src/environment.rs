//! The environment variables that a guest's processes get from their template, and those that
//! make them trust the gateway's CA.

use std::collections::BTreeMap;

use dormouse_link::message::{CA_BUNDLE, CA_FILE, JAVA_TRUST};

use crate::spec::Image;

/// Variables that replace the roots which a program brings with it.
const BUNDLE_VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];
/// Variables that add to the roots which a program brings with it.
const CA_VARIABLES: [&str; 2] = ["NODE_EXTRA_CA_CERTS", "DENO_CERT"];

/// The variables that are the same in every sandbox of a template.
pub fn of_image(image: &Image) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::new();
    for name in BUNDLE_VARIABLES {
        variables.insert(name.to_owned(), CA_BUNDLE.to_owned());
    }
    for name in CA_VARIABLES {
        variables.insert(name.to_owned(), CA_FILE.to_owned());
    }
    variables.extend(image.env.clone());
    variables
}

/// Points Java at a trust store with the gateway's CA. Java announces the variable at every
/// start, so it is set only where it is needed.
pub fn add_java_trust(variables: &mut BTreeMap<String, String>) {
    let options = format!("-Djavax.net.ssl.trustStore={JAVA_TRUST}");
    variables.insert("JAVA_TOOL_OPTIONS".to_owned(), options);
}
