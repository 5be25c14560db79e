// VMware's vSphere simulator, on loopback. It prints its URL; log in as user / pass.
package main

import (
	"crypto/tls"
	"fmt"
	"log"
	"net"
	"net/url"
	"os"
	"os/signal"
	"syscall"

	"github.com/vmware/govmomi/simulator"
)

func main() {
	models := map[string]func() *simulator.Model{"esx": simulator.ESX, "vc": simulator.VPX}
	if len(os.Args) != 4 || models[os.Args[1]] == nil {
		log.Fatal("usage: vcsim esx|vc 127.0.0.1:PORT CERTIFICATE-AND-KEY.pem")
	}
	host, _, err := net.SplitHostPort(os.Args[2])
	if err != nil || !net.ParseIP(host).IsLoopback() {
		log.Fatal("the address must be LOOPBACK-IP:PORT")
	}
	// The simulator's own certificate has a key too short for a client that verifies it.
	certificate, err := tls.LoadX509KeyPair(os.Args[3], os.Args[3])
	if err != nil {
		log.Fatal(err)
	}
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGINT, syscall.SIGTERM)
	model := models[os.Args[1]]()
	defer model.Remove() // Its datastores are folders under $TMPDIR.
	if err := model.Create(); err != nil {
		log.Fatal(err)
	}
	model.Service.TLS = &tls.Config{Certificates: []tls.Certificate{certificate}}
	model.Service.Listen = &url.URL{Host: os.Args[2], User: url.UserPassword("user", "pass")}
	fmt.Printf("https://%s/sdk\n", model.Service.NewServer().URL.Host)
	<-stop
}
