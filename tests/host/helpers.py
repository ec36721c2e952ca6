from pyobserver.host.cancellation import Cause


def cancel_run(host, run_id, by, reason):
    """What a hub does with a request to cancel. True if it took effect."""
    if token := host._claim_run(run_id, Cause.of(by, reason)):
        token._call_back()
    return token is not None
