//! Reloads the operator's own certificate, so that replacing its files needs no restart.

use std::time::Duration;

use dormouse_api::units::timestamp;
use dormouse_node::config::https::Files;

use super::Https;

const RELOAD_INTERVAL: Duration = Duration::from_secs(5);

pub async fn keep_reloading(https: &Https, files: &Files) {
    loop {
        reload(https, files);
        tokio::time::sleep(RELOAD_INTERVAL).await;
    }
}

fn reload(https: &Https, files: &Files) {
    let certificate = match files.read(Some(&https.domain)) {
        Ok(certificate) => certificate,
        Err(error) => {
            https.report_problem(format!(
                "{error:#}; the one from before is served until the files are mended"
            ));
            return;
        }
    };
    https.present(&certificate);

    if certificate.expires_at > dormouse_base::now() {
        https.clear_problem();
    } else {
        let expired_at = timestamp(certificate.expires_at);
        let path = files.chain.display();
        https.report_problem(format!(
            "the certificate expired at {expired_at}; replace {path}"
        ));
    }
}
