// Connects lwIP to the device in radio.mjs. As with the real radio, GPIO 24 asks for attention,
// and frames are then received at PendSV into lwIP's pool of packet buffers.

#include "cyw43.h"

#include "hardware/gpio.h"
#include "lwip/etharp.h"
#include "lwip/ethip6.h"
#include "netif/ethernet.h"

// With this much, the Python heap is as large as in the official image.
#define BUFFER_BYTES 9280

typedef struct {
    uint32_t associate; // 1 joins the network, and 0 leaves it
    int32_t link; // CYW43_LINK_DOWN, _JOIN, _NONET or _UP
    uint32_t length; // of the next frame to receive, or of the one to send
    void *receive_into;
    void *send_from;
} radio_t;

static volatile radio_t *const radio = (radio_t *)0x40070000;
static uint8_t buffer[BUFFER_BYTES];

cyw43_t cyw43_state;

static err_t send_frame(struct netif *netif, struct pbuf *frame) {
    radio->length = pbuf_copy_partial(frame, buffer, frame->tot_len, 0);
    radio->send_from = buffer;
    return ERR_OK;
}

static err_t describe(struct netif *netif) {
    netif->linkoutput = send_frame;
    netif->output = etharp_output;
    netif->output_ip6 = ethip6_output;
    netif->mtu = 1500;
    netif->flags = NETIF_FLAG_BROADCAST | NETIF_FLAG_ETHARP | NETIF_FLAG_ETHERNET
        | NETIF_FLAG_IGMP | NETIF_FLAG_MLD6;
    netif->hwaddr_len = sizeof cyw43_state.mac;
    memcpy(netif->hwaddr, cyw43_state.mac, netif->hwaddr_len);
    return ERR_OK;
}

void cyw43_init(cyw43_t *self) {
    memcpy(self->mac, "\x02\x00\x00\x00\x00\x02", sizeof self->mac);
    gpio_init(CYW43_PIN_WL_HOST_WAKE);
}

void cyw43_wifi_set_up(cyw43_t *self, int itf, bool up, uint32_t country) {
    struct netif *netif = &self->netif[CYW43_ITF_STA];
    if (itf != CYW43_ITF_STA) {
        mp_raise_OSError(MP_EOPNOTSUPP);
    }
    if (!up) {
        cyw43_associate(false);
    } else if (!netif_is_up(netif)) {
        CYW43_THREAD_ENTER
        memcpy(netif->name, "w0", sizeof netif->name);
        netif_add_noaddr(netif, self, describe, ethernet_input);
        netif_set_hostname(netif, CYW43_HOST_NAME);
        netif_set_default(netif);
        netif_set_up(netif);
        netif_create_ip6_linklocal_address(netif, true);
        dhcp_set_struct(netif, &self->dhcp);
        dhcp_start(netif);
        mdns_resp_add_netif(netif, CYW43_HOST_NAME);
        CYW43_THREAD_EXIT
    }
}

int cyw43_associate(bool wanted) {
    if (!netif_is_up(&cyw43_state.netif[CYW43_ITF_STA])) {
        return -MP_EPERM;
    }
    radio->associate = wanted;
    return 0;
}

int cyw43_tcpip_link_status(cyw43_t *self, int itf) {
    int link = itf == CYW43_ITF_STA ? radio->link : CYW43_LINK_DOWN;
    bool has_address = !ip4_addr_isany(netif_ip4_addr(&self->netif[itf]));
    return link == CYW43_LINK_UP && !has_address ? CYW43_LINK_NOIP : link;
}

void cyw43_poll(void) {
    struct netif *netif = &cyw43_state.netif[CYW43_ITF_STA];
    radio->receive_into = NULL; // This says that a change of the link has been seen.
    if (radio->link == CYW43_LINK_UP) {
        netif_set_link_up(netif);
    } else {
        netif_set_link_down(netif);
    }
    for (uint16_t length; (length = radio->length);) {
        radio->receive_into = buffer;
        struct pbuf *frame = pbuf_alloc(PBUF_RAW, length, PBUF_POOL);
        if (frame) {
            pbuf_take(frame, buffer, length);
            netif->input(frame, netif);
        }
    }
    cyw43_post_poll_hook();
}
