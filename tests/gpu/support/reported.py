from kiln.formats import features


def active(log):
    """The features that a server's log shows as active."""
    return {report.feature for report in features.parse(log.splitlines()) if report.active}
