// A stand-in for the Pico W's radio driver: the names that MicroPython uses, and no more.
// It joins any network, through the device in radio.mjs. It cannot scan or be an access point.

#pragma once

#include <string.h>

#include "cyw43_configport.h"
#include "lwip/dhcp.h"
#include "lwip/netif.h"

enum { CYW43_ITF_STA, CYW43_ITF_AP };
enum { CYW43_NO_POWERSAVE_MODE, CYW43_PM1_POWERSAVE_MODE, CYW43_PM2_POWERSAVE_MODE };
enum {
    CYW43_LINK_BADAUTH = -3,
    CYW43_LINK_NONET,
    CYW43_LINK_FAIL,
    CYW43_LINK_DOWN,
    CYW43_LINK_JOIN,
    CYW43_LINK_NOIP,
    CYW43_LINK_UP,
};
enum {
    CYW43_AUTH_OPEN,
    CYW43_AUTH_WPA2_AES_PSK,
    CYW43_AUTH_WPA2_MIXED_PSK,
    CYW43_AUTH_WPA3_SAE_AES_PSK,
    CYW43_AUTH_WPA3_WPA2_AES_PSK,
};
enum {
    CYW43_IOCTL_GET_ANTDIV,
    CYW43_IOCTL_SET_ANTDIV,
    CYW43_IOCTL_GET_CHANNEL,
    CYW43_IOCTL_GET_SSID,
    CYW43_IOCTL_GET_VAR,
    CYW43_IOCTL_SET_VAR,
    CYW43_IOCTL_SET_MONITOR,
};

#define CYW43_CHANNEL_NONE (-1)
#define CYW43_TRACE_MAC 1
#define CYW43_COUNTRY(first, second, revision) 0
#define CYW43_STAT_INC(counter)

typedef struct {
    struct netif netif[2];
    struct dhcp dhcp;
    uint32_t trace_flags;
    uint32_t power_mode;
    uint8_t mac[6];
    bool led;
} cyw43_t;

typedef struct {
    uint8_t ssid[32], ssid_len, bssid[6], scan_type;
} cyw43_wifi_scan_options_t;

typedef struct {
    uint8_t ssid[32], ssid_len, bssid[6], channel, auth_mode;
    int16_t rssi;
} cyw43_ev_scan_result_t;

extern cyw43_t cyw43_state;

void cyw43_init(cyw43_t *self);
void cyw43_irq_init(void);
void cyw43_poll(void);
void cyw43_wifi_set_up(cyw43_t *self, int itf, bool up, uint32_t country);
int cyw43_tcpip_link_status(cyw43_t *self, int itf);
int cyw43_associate(bool wanted);

#define cyw43_wifi_join(self, ssid_len, ssid, key_len, key, auth, bssid, channel) \
    ((void)(self), (void)(auth), cyw43_associate(true))
#define cyw43_wifi_leave(self, itf) ((void)(self), cyw43_associate(false))
#define cyw43_deinit(self) cyw43_wifi_leave(self, CYW43_ITF_STA)
#define cyw43_wifi_get_mac(self, itf, out) memcpy(out, (self)->mac, 6)
#define cyw43_wifi_get_rssi(self, out) (*(out) = -50)
#define cyw43_wifi_pm(self, mode) ((self)->power_mode = (mode))
#define cyw43_wifi_get_pm(self, out) (*(out) = (self)->power_mode)
#define cyw43_gpio_set(self, pin, value) ((self)->led = (value))
#define cyw43_gpio_get(self, pin, out) (*(out) = (self)->led)

static inline int cyw43_unsupported(cyw43_t *self, ...) {
    return -MP_EOPNOTSUPP;
}

#define cyw43_send_ethernet cyw43_unsupported
#define cyw43_wifi_scan cyw43_unsupported
#define cyw43_wifi_scan_active(self) false
#define cyw43_ioctl(self, command, length, buffer, itf) ((void)(self), memset(buffer, 0, length))
#define cyw43_wifi_ap_set_auth cyw43_unsupported
#define cyw43_wifi_ap_set_channel cyw43_unsupported
#define cyw43_wifi_ap_set_password cyw43_unsupported
#define cyw43_wifi_ap_set_ssid cyw43_unsupported
#define cyw43_wifi_ap_get_auth(self) CYW43_AUTH_OPEN
#define cyw43_wifi_ap_get_ssid(self, length, out) (*(length) = 0, *(out) = (self)->mac)
#define cyw43_wifi_ap_get_stas(self, count, macs) ((void)(macs), *(count) = 0)
