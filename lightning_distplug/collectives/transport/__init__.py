"""How bytes travel: on the host plane, or through the device backend's collectives."""
