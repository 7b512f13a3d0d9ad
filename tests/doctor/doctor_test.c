/* The survey, the advice and the energy meter, on made-up trees of /sys, /dev and /etc. */
#include "base/file.h"
#include "cli/doctor_advice.h"
#include "unit.h"

#include <math.h>
#include <stdlib.h>

#define PCI "/sys/bus/pci/devices/"
#define RAPL "/sys/class/powercap/intel-rapl:"

#define NO_VULKAN "{'name':'vulkan','available':false}"
#define VULKAN "{'name':'vulkan:0','available':true,'description':'Intel(R) Arc(tm) Graphics'}"
#define NO_OPENVINO "{'name':'openvino','available':false}"
#define OPENVINO(name) "{'name':'openvino:" name "','available':true,'description':'Intel(R)'}"

static arena memory;
static char *root;

static int make_root(void **state) {
    (void)state;
    root = mkdtemp(arena_string(&memory, "/tmp/stoker-doctor-XXXXXX"));
    return !root;
}

static int remove_root(void **state) {
    (void)state;
    const bool removed = path_remove(root);
    arena_free(&memory);
    return !removed;
}

static void put(const char *folder, const char *name, const char *text) {
    stoker_error error;
    const char *place = arena_printf(&memory, "%s%s", root, folder);
    assert_ok(folder_create(place, 0, &error));
    assert_ok(file_write(arena_printf(&memory, "%s/%s", place, name), FILE_REPLACE, slice_of(text),
                         &error));
}

static void put_laptop(void) {
    put(PCI "0000:00:02.0", "uevent", "DRIVER=xe\nPCI_CLASS=30000\nPCI_ID=8086:64A0\n");
    put(PCI "0000:00:02.0", "resource", "0x4000000000 0x400fffffff 0x14220c\n");
    put(PCI "0000:00:02.0/drm/renderD128", "dev", "");
    put("/dev/dri", "renderD128", "");
    put(PCI "0000:00:0b.0", "uevent", "DRIVER=intel_vpu\nPCI_CLASS=120000\nPCI_ID=8086:643E\n");
    put(PCI "0000:00:0b.0/accel/accel0", "dev", "");
    put("/dev/accel", "accel0", "");
    put(PCI "0000:00:1f.3", "uevent", "DRIVER=snd_hda_intel\nPCI_CLASS=40100\nPCI_ID=8086:A828\n");
}

static hardware survey(void) {
    hardware machine;
    assert_true(hardware_survey(&memory, root, &machine));
    return machine;
}

/* `fixes` holds a piece of each fix in turn, and ends with a NULL. */
static void check_advice(hardware machine, const char *devices, const char *const *fixes) {
    stoker_error error;
    const json *parsed;
    buffer text = {0};
    json_format(&text, arena_printf(&memory, "[%s]", devices));
    assert_ok(json_parse(&memory, buffer_slice(&text), &parsed, &error));
    buffer_truncate(&text, 1);
    advice_write(&machine, parsed, &text);
    buffer_append_char(&text, ']');
    assert_ok(json_parse(&memory, buffer_slice(&text), &parsed, &error));
    JSON_EACH (each, parsed) {
        if (!*fixes || !strstr(json_string(json_get(each, "fix"), ""), *fixes))
            fail_msg("expected %s in %s", *fixes ? *fixes : "no more", text.data);
        fixes++;
    }
    assert_null(*fixes);
    buffer_free(&text);
}

#define ADVISES(machine, devices, ...)                                                             \
    check_advice(machine, devices, (const char *const[]){__VA_ARGS__, NULL})

static void a_working_laptop_needs_nothing(void **state) {
    (void)state;
    put_laptop();
    put("/etc", "os-release", "PRETTY_NAME=\"Arch Linux\"\nBUILD_ID=rolling\nID=arch\n");
    const hardware machine = survey();
    assert_string_equal(machine.system_name, "Arch Linux");
    assert_int_equal(machine.accelerator_count, 2);
    assert_int_equal(machine.accelerators[0].product, 0x64a0);
    assert_string_equal(machine.accelerators[0].kernel_driver, "xe");
    assert_string_equal(machine.accelerators[1].node, "/dev/accel/accel0");
    ADVISES(machine, VULKAN "," OPENVINO("gpu.0") "," OPENVINO("npu"), NULL);
}

static void packages_follow_the_distribution(void **state) {
    (void)state;
    put_laptop();
    const char *no_drivers = NO_VULKAN "," OPENVINO("cpu");
    ADVISES(survey(), no_drivers, "Install Mesa", "compute-runtime/releases", "linux-npu-driver");
    put("/etc", "os-release", "ID=endeavouros\nID_LIKE='arch'\n");
    ADVISES(survey(), no_drivers, "pacman -S vulkan-intel", "pacman -S intel-compute-runtime",
            "pacman -S intel-npu-driver");
    put("/etc", "os-release", "ID=linuxmint\nID_LIKE=\"ubuntu debian\"");
    ADVISES(survey(), no_drivers, "apt install mesa-vulkan", "intel-opencl-icd",
            "linux-npu-driver");
    ADVISES(survey(), VULKAN "," NO_OPENVINO, "pip install openvino");
    ADVISES(survey(), "", "Build again", "-Dopenvino=true");
}

static void a_device_out_of_reach_comes_before_its_drivers(void **state) {
    (void)state;
    put_laptop();
    hardware machine = survey();
    machine.accelerators[0].accessible = machine.accelerators[1].accessible = false;
    machine.accelerators[0].group = "render";
    machine.accelerators[1].group = "root";
    ADVISES(machine, NO_VULKAN "," NO_OPENVINO, "usermod -aG render", "chgrp render /dev/accel/");
    assert_true(path_remove(arena_printf(&memory, "%s/dev", root)));
    put(PCI "0000:00:0b.0", "uevent", "PCI_CLASS=120000\nPCI_ID=8086:643E\n");
    ADVISES(survey(), NO_VULKAN "," NO_OPENVINO, "--device /dev/dri/renderD128", "newer kernel");
}

static void a_second_card_is_counted_and_its_window_measured(void **state) {
    (void)state;
    put_laptop();
    put(PCI "0000:03:00.0", "uevent", "DRIVER=xe\nPCI_CLASS=30000\nPCI_ID=8086:E20B\n");
    put(PCI "0000:03:00.0/drm/renderD129", "dev", "");
    put("/dev/dri", "renderD129", "");
    put(PCI "0000:03:00.0", "resource",
        "0x80000000 0x80ffffff 0x140204\n0x0 0x0 0x0\n0x6000000000 0x600fffffff 0x14220c\n");
    ADVISES(survey(), VULKAN "," NO_OPENVINO, "openvino", "Mesa", "Resizable BAR");
    put(PCI "0000:03:00.0", "resource", "0x6000000000 0x63ffffffff 0x14220c\n");
    ADVISES(survey(), VULKAN "," VULKAN "," NO_OPENVINO, "openvino");
}

static void energy_counts_packages_and_cards_across_a_wrap(void **state) {
    (void)state;
    const char *card = "/sys/class/drm/renderD128/device/hwmon/hwmon3";
    energy_meter meter, with_card;
    energy_start(&memory, root, false, &meter);
    assert_true(isnan(energy_joules(&meter)));
    put(RAPL "0", "name", "package-0\n");
    put(RAPL "0", "energy_uj", "9000000\n");
    put(RAPL "0", "max_energy_range_uj", "10000000\n");
    put(RAPL "0:0", "name", "core\n");
    put(RAPL "0:0", "energy_uj", "0\n");
    energy_start(&memory, root, true, &with_card);
    assert_true(isnan(energy_joules(&with_card)));

    put(card, "energy1_input", "5000000\n");
    energy_start(&memory, root, false, &meter);
    energy_start(&memory, root, true, &with_card);
    put(RAPL "0", "energy_uj", "2000000\n");
    put(RAPL "0:0", "energy_uj", "1000000\n");
    put(card, "energy1_input", "45000000\n");
    assert_true(energy_joules(&meter) == 3);
    assert_true(energy_joules(&with_card) == 43);
}

#define IN_A_ROOT(test) cmocka_unit_test_setup_teardown(test, make_root, remove_root)

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_A_ROOT(a_working_laptop_needs_nothing),
        IN_A_ROOT(packages_follow_the_distribution),
        IN_A_ROOT(a_device_out_of_reach_comes_before_its_drivers),
        IN_A_ROOT(a_second_card_is_counted_and_its_window_measured),
        IN_A_ROOT(energy_counts_packages_and_cards_across_a_wrap),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
