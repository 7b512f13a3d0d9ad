/* Just enough of libopenvino_c for an old version to name itself. */
int ov_get_openvino_version(const char **texts);
void ov_version_free(const char **texts);

int ov_get_openvino_version(const char **texts) {
    texts[0] = "2025.3.0-19807";
    texts[1] = "OpenVINO Runtime";
    return 0;
}

void ov_version_free(const char **texts) {
    (void)texts;
}
