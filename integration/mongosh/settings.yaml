# Keeps mongosh from contacting anything but the router.
mongosh:
  forceDisableTelemetry: true
  snippetIndexSourceURLs: ""
  updateURL: ""
